"""Records a Django application: its migrations, then its admin and its own pages. Runs in its environment."""

import json
import random
import sys
from decimal import Decimal
from pathlib import Path

import django
import pymysql
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor

from benchmarks.sql_workload.drivers import django_work
from benchmarks.sql_workload.drivers.recorder import Recorder
from benchmarks.sql_workload.steps import Role, save

_CONTRIB = [
    "admin",
    "auth",
    "contenttypes",
    "sessions",
    "messages",
    "staticfiles",
    "sites",
    "flatpages",
    "redirects",
]
_WAGTAIL = "contrib.forms contrib.redirects contrib.search_promotions embeds sites users snippets documents"
_APPS = {
    "django": [],
    "wagtail": [
        *(f"wagtail.{name}" for name in f"{_WAGTAIL} images search admin".split()),
        *("wagtail", "taggit", "django.contrib.postgres"),
    ],
    "celery": ["django_celery_beat", "django_celery_results"],
    "oauth-toolkit": ["oauth2_provider"],
    "oscar": ["sorl.thumbnail"],
    "allauth": [
        "allauth",
        *(f"allauth.{name}" for name in ("account", "socialaccount", "mfa", "usersessions")),
    ],
}
_MIDDLEWARE = {
    "django": ["django.contrib.flatpages.middleware.FlatpageFallbackMiddleware"],
    "oscar": ["oscar.apps.basket.middleware.BasketMiddleware"],
    "allauth": ["allauth.account.middleware.AccountMiddleware"],
}
urlpatterns = []


def _database(engine: str, address: dict[str, str]) -> dict[str, object]:
    pymysql.install_as_MySQLdb()
    backend = {"postgres": "postgresql", "sqlite": "sqlite3", "mysql": "mysql"}[engine]
    return {
        "ENGINE": f"django.db.backends.{backend}",
        "OPTIONS": {"server_side_binding": True} if engine == "postgres" else {},
        **{key.upper(): value for key, value in address.items()},
    }


def _configure(name: str, engine: str, address: dict[str, str]) -> None:
    extra, installed = {}, _APPS[name]
    if name == "oscar":
        from oscar import INSTALLED_APPS, defaults

        installed += [app for app in INSTALLED_APPS if not app.startswith("django.")]
        extra = {key: value for key, value in vars(defaults).items() if key.isupper()}
        extra["HAYSTACK_CONNECTIONS"] = {
            "default": {"ENGINE": "haystack.backends.simple_backend.SimpleEngine"}
        }
    processors = ["django.template.context_processors.request", "django.contrib.auth.context_processors.auth"]
    templates = {"context_processors": processors}
    settings.configure(
        DATABASES={"default": _database(engine, address)},
        INSTALLED_APPS=[*(f"django.contrib.{app}" for app in _CONTRIB), *installed],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
            *_MIDDLEWARE.get(name, []),
        ],
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": templates,
            }
        ],
        ROOT_URLCONF=__name__,
        SECRET_KEY="recording",
        ALLOWED_HOSTS=["*"],
        SITE_ID=1,
        STATIC_URL="/static/",
        MEDIA_ROOT="media",
        EMAIL_BACKEND="django.core.mail.backends.locmem.EmailBackend",
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
        WAGTAIL_SITE_NAME="site",
        WAGTAILADMIN_BASE_URL="http://testserver",
        WAGTAIL_ENABLE_UPDATE_CHECK=False,
        **extra,
    )
    django.setup()


def main(name: str, engine: str, address: str, out: str) -> None:
    random.seed(0)
    _configure(name, engine, json.loads(address))
    recorder = Recorder(engine)

    def listen(execute, sql, parameters, many, context):
        parameters = list(parameters) if many else parameters
        result = execute(sql, parameters, many, context)
        for values in parameters if many else [parameters]:
            if engine == "sqlite" and values:
                # Django registers this adapter with the driver.
                values = [str(value) if isinstance(value, Decimal) else value for value in values]
            recorder.add_formatted(str(sql), values)
        return result

    def progress(event, migration=None, fake=False):
        if event == "apply_success":
            counted = name == "django" or migration.app_label not in _CONTRIB
            recorder.end_migration(str(migration), Role.MIGRATION if counted else Role.SETUP)

    with connection.execute_wrapper(listen):
        migrator = MigrationExecutor(connection, progress)
        migrator.recorder.ensure_schema()
        recorder.end_migration("django_migrations", Role.MIGRATION if name == "django" else Role.SETUP)
        migrator.migrate(migrator.loader.graph.leaf_nodes())
        call_command("migrate", verbosity=0)
        recorder.end_queries("migrate")
        urlpatterns.extend(django_work.urls(name))
        for done in django_work.work(name):
            recorder.end_queries(done)
    save(recorder.recording, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
