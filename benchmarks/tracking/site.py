"""A small shop. It knows nothing of any cache."""

from django.db import connection
from django.http import HttpResponse
from django.template import engines
from django.urls import path

from benchmarks.tracking.models import Category, Maker, Product, Review

_MENU = """<nav>{% for it in menu %}<a href="{% url 'category' it.id %}">{{ it.name }}</a>
{% endfor %}</nav>"""
_PRODUCT = """<h1>{{ product.name }}</h1> {{ product.price }} by {{ product.maker.name }}
{% for it in product.review_set.all %}<p>{{ it.text|truncatewords:30 }}</p>{% endfor %}"""
_CATEGORY = """{% for it in products %}<li><a href="{% url 'product' it.id %}">{{ it.name }}</a>
{{ it.price }} by {{ it.maker.name }}</li>{% endfor %}"""
_PAGES = {it: engines["django"].from_string(_MENU + it) for it in (_PRODUCT, _CATEGORY)}


def _render(request, page, **values):
    menu = Category.objects.order_by("id")
    return HttpResponse(_PAGES[page].render({"menu": menu, **values}, request))


def product(request, id):
    return _render(request, _PRODUCT, product=Product.objects.get(id=id))


def category(request, id):
    products = Product.objects.filter(category_id=id).prefetch_related("maker").order_by("id")
    return _render(request, _CATEGORY, products=products)


def price(request, id):
    return HttpResponse(str(Product.objects.get(id=id).price))


urlpatterns = [
    path(f"{it.__name__}/<int:id>", it, name=it.__name__) for it in (product, category, price)
]


def create():
    with connection.schema_editor() as editor:
        for model in Maker, Category, Product, Review:
            editor.create_model(model)
    Maker.objects.bulk_create(Maker(name=f"Maker {it}") for it in range(50))
    Category.objects.bulk_create(Category(name=f"Category {it}") for it in range(10))
    Product.objects.bulk_create(
        Product(name=f"Product {it}", price=it, maker_id=1 + it % 50, category_id=1 + it // 20)
        for it in range(200)
    )
    Review.objects.bulk_create(
        Review(text="A fine kettle. " * 20, product_id=1 + it % 200) for it in range(1000)
    )


def save(id, price):
    found = Product.objects.get(id=id)
    found.price = price
    found.save()


def update(id, price):
    Product.objects.filter(id=id).update(price=price)


def raw(id, price):
    with connection.cursor() as cursor:
        cursor.execute("UPDATE tracking_product SET price = %s WHERE id = %s", [price, id])
