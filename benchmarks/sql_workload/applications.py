"""The applications that are recorded. The held-out ones were not run while the SQL runner was written."""

from typing import NamedTuple

ENGINES = ("postgres", "sqlite", "mysql")
_DJANGO = ("django==5.2.20", "psycopg[binary]==3.3.11", "pymysql==1.2.4", "model-bakery==1.20.5")
_ALEMBIC = ("alembic==1.20.1", "sqlalchemy==2.1.11", "psycopg[binary]==3.3.11")


class Application(NamedTuple):
    # A module of `drivers`, which runs the application; or "pip" or "npm", for a package that is only unpacked.
    driver: str
    packages: tuple[str, ...]
    engines: tuple[str, ...] = ("postgres", "sqlite")
    # Where an unpacked package has its migrations.
    files: str = ""
    held_out: bool = False


APPLICATIONS = {
    "django": Application("django_apps", _DJANGO, ENGINES),
    "wagtail": Application("django_apps", ("wagtail==8.1.1", *_DJANGO)),
    "celery": Application(
        "django_apps", ("django-celery-beat==2.9.0", "django-celery-results==2.6.0", *_DJANGO)
    ),
    "oauth-toolkit": Application("django_apps", ("django-oauth-toolkit==3.4.2", *_DJANGO), ENGINES),
    "mlflow": Application("alembic_apps", ("mlflow-skinny==3.19.0", "pandas", "flask", *_ALEMBIC)),
    "prefect": Application("alembic_apps", ("prefect==3.10.0", *_ALEMBIC)),
    "litellm": Application(
        "pip", ("litellm-proxy-extras==0.4.132",), ("postgres",), "*/migrations/*/migration.sql"
    ),
    "procrastinate": Application("pip", ("procrastinate==3.12.0",), ("postgres",), "*/sql/migrations/*.sql"),
    "promptfoo": Application("npm", ("promptfoo@0.126.0",), ("sqlite",), "package/dist/drizzle/*.sql"),
    "oscar": Application(
        "django_apps",
        ("django-oscar[sorl-thumbnail]==4.2.1", "factory-boy", "django-webtest", *_DJANGO),
        held_out=True,
    ),
    "allauth": Application(
        "django_apps", ("django-allauth[socialaccount,mfa]==65.24.0", *_DJANGO), ENGINES, held_out=True
    ),
    "optuna": Application("alembic_apps", ("optuna==5.1.0", *_ALEMBIC), held_out=True),
    "lobechat": Application(
        "npm", ("@lobehub/chat@1.143.3",), ("postgres",), "package/packages/database/migrations/*.sql", True
    ),
    "graphile-worker": Application(
        "npm", ("graphile-worker@0.18.0",), ("postgres",), "package/sql/*.sql", True
    ),
}
