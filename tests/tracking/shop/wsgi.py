import os
import sys
from importlib import import_module

from django.core.wsgi import get_wsgi_application

os.environ["DJANGO_SETTINGS_MODULE"] = "shop.settings"
if "SHOP_PSYCOPG2" in os.environ:  # Django takes it only if psycopg is missing
    sys.modules["psycopg"] = None
    import_module("django.db.backends.postgresql.base")
    del sys.modules["psycopg"]
application = get_wsgi_application()
