"""Ordinary work in each Django application. Each function yields a name for what it has just done."""

import random
import sys
from collections.abc import Iterator

from django.apps import apps
from django.contrib import admin
from django.contrib.auth import get_user_model
from django.core.management import call_command
from django.test import Client
from django.urls import include, path, reverse

PASSWORD = "a long pass phrase"


def urls(name: str) -> list[object]:
    own = {
        "wagtail": "wagtail.admin.urls",
        "allauth": "allauth.urls",
        "oauth-toolkit": "oauth2_provider.urls",
    }
    patterns = [path("admin/", admin.site.urls)]
    if name in own:
        patterns.append(path("app/", include(own[name])))
    if name == "wagtail":
        patterns += [path("documents/", include("wagtail.documents.urls")), path("", include("wagtail.urls"))]
    if name == "oscar":
        patterns.append(path("i18n/", include("django.conf.urls.i18n")))
        patterns.append(path("app/", include(apps.get_app_config("oscar").urls[0])))
    return patterns


def _visit(client: Client, pages: str) -> Iterator[str]:
    for page in pages.split():
        client.get(f"/app/{page}", follow=True)
        yield f"get {page}"


def _edit_in_admin(client: Client, row) -> None:
    """Lists, searches, opens and saves it, as a person would."""
    prefix = f"admin:{row._meta.app_label}_{row._meta.model_name}"
    client.get(reverse(f"{prefix}_changelist"))
    client.get(reverse(f"{prefix}_changelist"), {"q": "a", "o": "-1"})
    page = reverse(f"{prefix}_change", args=[row.pk])
    context = getattr(client.get(page), "context_data", None)
    if context and "adminform" in context:
        values = {field.html_name: field.value() for field in context["adminform"].form}
        client.post(page, {name: value for name, value in values.items() if value is not None})
    client.get(reverse(f"{prefix}_history", args=[row.pk]))


def _each_model(client: Client, name: str) -> Iterator[str]:
    """Makes rows of each model, changes one and deletes one, through the admin where it is registered."""
    from model_bakery import baker

    # A number may say how many more rows to make.
    baker.generators.add("django.db.models.PositiveIntegerField", lambda: random.randint(1, 9))
    for model in apps.get_models():
        if model._meta.proxy or model.__module__.startswith("django.") != (name == "django"):
            continue
        try:
            kept, doomed = baker.make(model, _quantity=2)
            kept.save()
            if admin.site.is_registered(model):
                _edit_in_admin(client, kept)
                page = reverse(
                    f"admin:{model._meta.app_label}_{model._meta.model_name}_delete", args=[doomed.pk]
                )
                client.post(page, {"post": "yes"})
            else:
                list(model._default_manager.all()[:20])
                doomed.delete()
        except Exception as error:
            # Some models refuse made-up values. What was sent before that stays in the recording.
            print(f"  no rows of {model._meta.label}: {type(error).__name__}", file=sys.stderr)
        yield f"model {model._meta.label}"


def _django(client: Client, user) -> Iterator[str]:
    client.post("/admin/auth/group/add/", {"name": "Editors", "permissions": [1, 2, 3, 4]})
    client.post("/admin/auth/user/add/", {"username": "bo", "password1": PASSWORD, "password2": PASSWORD})
    bo = get_user_model().objects.get(username="bo")
    bo.groups.set(apps.get_model("auth.Group").objects.all())
    bo.user_permissions.add(5, 6)
    bo.get_all_permissions()
    yield "users and groups"
    client.post("/admin/flatpages/flatpage/add/", {"url": "/about/", "title": "Über uns", "sites": [1]})
    client.post(
        "/admin/auth/user/", {"action": "delete_selected", "_selected_action": [bo.pk], "post": "yes"}
    )
    client.get("/admin/")
    call_command("clearsessions")
    call_command("remove_stale_contenttypes", interactive=False)
    yield "housekeeping"


def _wagtail(client: Client, user) -> Iterator[str]:
    from wagtail.models import Page

    home = Page.objects.get(depth=2)
    pages = [home.add_child(instance=Page(title=f"News {n}", slug=f"news-{n}")) for n in range(4)]
    for page in pages:
        page.title += " today"
        page.save_revision(user, log_action=True).publish(user)
    yield "publish"
    pages[0].copy(update_attrs={"slug": "copy"}, user=user)
    pages[1].move(pages[2], "last-child", user)
    pages[3].unpublish(user=user)
    yield "copy, move and unpublish"
    pages[0].get_workflow().start(pages[0], user).current_task_state.approve(user)
    yield "workflow"
    call_command("update_index", verbosity=0)
    call_command("rebuild_references_index", verbosity=0)
    list(Page.objects.live().search("news"))
    yield "search"
    yield from _visit(
        client,
        f"""? pages/ pages/{home.pk}/ pages/{pages[0].pk}/edit/ pages/{pages[0].pk}/history/ pages/search/?q=news
        images/ documents/ users/ groups/ sites/ redirects/ searchpicks/ collections/ workflows/list/ account/
        reports/locked/ reports/workflow/ reports/site-history/ reports/aging-pages/ reports/page-types-usage/""",
    )
    Page.objects.get(pk=pages[2].pk).delete(user=user)
    for command in ("publish_scheduled", "purge_revisions", "fixtree"):
        call_command(command, verbosity=0)
    yield "delete and tidy"


def _celery(client: Client, user) -> Iterator[str]:
    from django_celery_beat.models import CrontabSchedule, IntervalSchedule, PeriodicTask
    from django_celery_results.models import TaskResult

    every = IntervalSchedule.objects.create(every=10, period="seconds")
    PeriodicTask.objects.create(name="poll", task="poll", interval=every)
    nightly = PeriodicTask.objects.create(
        name="sum", task="sum", crontab=CrontabSchedule.objects.create(hour=3)
    )
    _edit_in_admin(client, nightly)
    every.delete()
    yield "schedules"
    for status in ("STARTED", "SUCCESS"):
        TaskResult.objects.store_result("application/json", "utf-8", "task-1", "42", status)
    TaskResult.objects.delete_expired(0)
    yield "results"


def _oauth_toolkit(client: Client, user) -> Iterator[str]:
    secrets = {"client_id": "id", "client_secret": "secret"}
    apps.get_model("oauth2_provider.Application").objects.create(
        user=user, client_type="confidential", authorization_grant_type="password", **secrets
    )
    login = {"grant_type": "password", "username": user.username, "password": PASSWORD}
    tokens = client.post("/app/token/", login | secrets).json()
    again = {"grant_type": "refresh_token", "refresh_token": tokens["refresh_token"]}
    tokens = client.post("/app/token/", again | secrets).json()
    client.post("/app/revoke_token/", {"token": tokens["access_token"]} | secrets)
    call_command("cleartokens")
    yield "tokens"
    yield from _visit(client, "applications/ authorized_tokens/")


def _oscar(client: Client, user) -> Iterator[str]:
    from oscar.apps.catalogue.categories import create_from_breadcrumbs
    from oscar.test import factories

    category = create_from_breadcrumbs("Books > Fiction")
    products = [factories.create_product(title=f"Book {n}", price=10 + n, num_in_stock=9) for n in range(3)]
    category.product_set.add(*products)
    factories.create_offer()
    yield "catalogue"
    for product in products:
        client.post(f"/app/basket/add/{product.pk}/", {"quantity": 2})
    order = factories.create_order(user=user)
    yield "basket and order"
    dashboard = (
        "? catalogue/ orders/ users/ offers/ ranges/ vouchers/ partners/ reviews/ catalogue/categories/"
    )
    yield from _visit(client, f"basket/ accounts/orders/ offers/ dashboard/orders/{order.number}/")
    yield from _visit(client, " ".join(f"dashboard/{page}" for page in dashboard.split()))
    products[0].delete()
    yield "delete"


def _allauth(client: Client, user) -> Iterator[str]:
    visitor = Client(raise_request_exception=False)
    form = {"username": "bo", "email": "bo@example.com", "password1": PASSWORD, "password2": PASSWORD}
    visitor.post("/app/signup/", form)
    visitor.post("/app/email/", {"action_add": "", "email": "other@example.com"})
    visitor.post("/app/email/", {"action_primary": "", "email": "other@example.com"})
    visitor.post("/app/email/", {"action_remove": "", "email": "bo@example.com"})
    visitor.post("/app/logout/")
    visitor.post("/app/password/reset/", {"email": "other@example.com"})
    visitor.post("/app/login/", {"login": "bo", "password": PASSWORD})
    yield "an account"
    yield from _visit(visitor, "email/ 2fa/ sessions/ 3rdparty/")


_WORK = {
    "django": _django,
    "wagtail": _wagtail,
    "celery": _celery,
    "oauth-toolkit": _oauth_toolkit,
    "oscar": _oscar,
    "allauth": _allauth,
}


def work(name: str) -> Iterator[str]:
    user = get_user_model().objects.create_superuser("ada", "ada@example.com", PASSWORD)
    client = Client(raise_request_exception=False)
    client.post("/admin/login/", {"username": "ada", "password": PASSWORD})
    yield "log in"
    yield from _WORK[name](client, user)
    yield from _each_model(client, name)
