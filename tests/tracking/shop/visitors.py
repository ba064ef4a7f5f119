"""Middleware that tells visitors apart, and says so in no `Vary`."""

from django.contrib.auth.middleware import PersistentRemoteUserMiddleware
from django.contrib.auth.models import User
from django.http import HttpResponseForbidden
from django.utils.deprecation import MiddlewareMixin
from django.utils.functional import SimpleLazyObject


class ProxyUserMiddleware(PersistentRemoteUserMiddleware):
    header = "HTTP_X_USER"


class SiteMiddleware(MiddlewareMixin):
    def process_request(self, request):
        if request.path == "/office" and request.META["REMOTE_ADDR"] != "127.0.0.1":
            return HttpResponseForbidden("go away")
        if token := request.headers.get("X-Token") or request.COOKIES.get("token"):
            request.user = SimpleLazyObject(lambda: User(username=token))
        return None
