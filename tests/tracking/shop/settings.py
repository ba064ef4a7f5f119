import json
import os
from urllib.parse import unquote, urlsplit

SECRET_KEY = "test"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = "shop.urls"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
INSTALLED_APPS = [*(f"django.contrib.{it}" for it in ("auth", "contenttypes", "sessions")), "shop"]
MIDDLEWARE = [
    "distrib.django.PageCacheMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django.middleware.gzip.GZipMiddleware",
    "django.middleware.http.ConditionalGetMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "shop.visitors.ProxyUserMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "shop.visitors.SiteMiddleware",
]
AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.RemoteUserBackend"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates"}]
LANGUAGE_CODE, LANGUAGES = "en", [(it, it) for it in ("en", "de", "fr")]
USE_X_FORWARDED_HOST = True
SECURE_PROXY_SSL_HEADER = "HTTP_X_FORWARDED_PROTO", "https"
CACHES = {
    "default": {
        "BACKEND": "distrib.django.CacheBackend",
        "OPTIONS": {"LAG": 0, "SHARED": "shared"},
    },
    "shared": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"},
}
DISTRIB_PAGES = {"MAX_BYTES": 2 * 2**20, "LAG": 0}


def database(url):
    url = urlsplit(url)
    found = {"ENGINE": "django.db.backends.postgresql", "HOST": url.hostname, "PORT": url.port}
    return found | {"NAME": url.path[1:], "USER": url.username, "PASSWORD": unquote(url.password)}


_given = json.loads(os.environ.get("SHOP_SETTINGS", "{}"))
_url = os.environ.get("SHOP_URL") or os.environ["DISTRIB_URL"]
DATABASES = {
    "default": database(_url) | _given.pop("DATABASE", {}),
    "tenant": database(os.environ.get("SHOP_TENANT", _url)),
}
globals().update(_given)
