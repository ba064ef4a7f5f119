from django.conf.urls.i18n import i18n_patterns
from django.urls import path

from shop import views

urlpatterns = [
    path("products/<int:id>", views.product),
    path("async/<int:id>", views.async_product),
    *i18n_patterns(path("hello", views.PLAIN["language"])),
    *(path(name, view) for name, view in views.PLAIN.items()),
]
