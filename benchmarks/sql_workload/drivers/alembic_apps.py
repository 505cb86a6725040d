"""Records an application that uses SQLAlchemy and Alembic. Runs in its environment."""

import asyncio
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import AsyncMock, Mock

from alembic import command
from alembic.runtime.migration import HeadMaintainer
from sqlalchemy import Engine, create_engine, event

from benchmarks.sql_workload.drivers.recorder import Recorder
from benchmarks.sql_workload.steps import save


def _url(address: dict[str, str], sqlite: str = "sqlite", postgres: str = "psycopg") -> str:
    if "host" not in address:
        return f"{sqlite}:///{address['name']}"
    return f"postgresql+{postgres}://{address['user']}@/{address['name']}?host={address['host']}"


def _mlflow(address: dict[str, str], recorder: Recorder) -> Iterator[str]:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param, RunTag
    from mlflow.store.db.utils import _upgrade_db
    from mlflow.store.tracking.dbmodels.initial_models import Base

    url = _url(address)
    Base.metadata.create_all(create_engine(url))
    recorder.end_migration("initial")
    _upgrade_db(create_engine(url))
    client = MlflowClient(url, url)
    experiment = client.create_experiment("churn", tags={"team": "growth"})
    runs = [client.create_run(experiment).info.run_id for _ in range(3)]
    for number, run in enumerate(runs):
        metrics = [Metric("loss", 1 / (step + number + 1), step, step) for step in range(5)]
        client.log_batch(run, metrics, [Param("depth", str(number))], [RunTag("stage", "dev")])
        client.log_metric(run, "loss", 0.01, step=9)
        client.set_tag(run, "stage", "done")
        client.set_terminated(run)
    yield "runs"
    client.search_runs([experiment], "metrics.loss < 0.5 and params.depth = '1'", order_by=["metrics.loss"])
    client.search_experiments(filter_string="tags.team = 'growth'")
    client.get_metric_history(runs[0], "loss")
    client.search_traces(locations=[experiment])
    yield "search"
    model = client.create_logged_model(experiment, "tree", runs[0], params={"depth": "1"})
    client.search_logged_models([experiment])
    client.delete_logged_model(model.model_id)
    client.create_registered_model("churn", {"kind": "tree"})
    for run in runs:
        client.create_model_version("churn", f"file:///models/{run}", run)
    client.set_registered_model_alias("churn", "champion", "2")
    client.rename_registered_model("churn", "retention")
    client.search_model_versions("name = 'retention'")
    client.search_registered_models()
    client.delete_model_version("retention", "1")
    client.delete_registered_model("retention")
    yield "models"
    client.delete_tag(runs[0], "stage")
    client.delete_run(runs[0])
    client.restore_run(runs[0])
    client.rename_experiment(experiment, "old")
    client.delete_experiment(experiment)
    yield "delete"


def _optuna(address: dict[str, str], recorder: Recorder) -> Iterator[str]:
    import optuna
    from alembic.config import Config

    url, config = _url(address), Config(Path(optuna.__file__).parent / "storages/_rdb/alembic.ini")
    config.set_main_option("script_location", str(Path(optuna.__file__).parent / "storages/_rdb/alembic"))
    config.set_main_option("sqlalchemy.url", url)
    command.upgrade(config, "head")
    storage = optuna.storages.RDBStorage(url, skip_compatibility_check=True)
    recorder.end_migration("missing tables")

    def objective(trial):
        x = trial.suggest_float("x", -5, 5) + trial.suggest_int("n", 1, 3)
        trial.set_user_attr("kind", trial.suggest_categorical("kind", ["a", "b"]))
        trial.report(x, 0)
        return x * x

    study = optuna.create_study(storage=storage, study_name="first", sampler=optuna.samplers.RandomSampler(0))
    study.set_user_attr("owner", "ada")
    study.optimize(objective, n_trials=5)
    yield f"optimize to {study.best_trial.number}"
    optuna.copy_study(
        from_study_name="first", from_storage=storage, to_storage=storage, to_study_name="second"
    )
    optuna.get_all_study_summaries(storage)
    optuna.delete_study(study_name="first", storage=storage)
    yield "copy and delete"


async def _prefect_requests(client) -> None:
    async def post(path, **body):
        response = await client.post(path, json=body)
        response.raise_for_status()
        return response.json() if response.content else None

    flow = (await post("/flows/", name="etl", tags=["nightly"]))["id"]
    await post("/work_pools/", name="pool", type="process")
    schedules = [{"schedule": {"interval": 3600}, "active": True}]
    made = await post(
        "/deployments/", name="hourly", flow_id=flow, work_pool_name="pool", schedules=schedules
    )
    await post(f"/deployments/{made['id']}/schedule")
    await post("/concurrency_limits/", tag="db", concurrency_limit=5)
    for number in range(3):
        run = (await post(f"/deployments/{made['id']}/create_flow_run", parameters={"n": number}))["id"]
        task = (await post("/task_runs/", flow_run_id=run, task_key="load", dynamic_key="0"))["id"]
        for state in ("PENDING", "RUNNING", "COMPLETED"):
            await post(f"/flow_runs/{run}/set_state", state={"type": state})
            await post(f"/task_runs/{task}/set_state", state={"type": state})
        line = {"name": "etl", "level": 20, "message": "done", "timestamp": "2025-01-01T00:00:00Z"}
        await client.post("/logs/", json=[line | {"flow_run_id": run}])
        await post("/artifacts/", key="report", type="markdown", data="# Done", flow_run_id=run)
    variable = await post("/variables/", name="region", value={"name": "north"})
    await client.patch(f"/variables/{variable['id']}", json={"value": 7})
    await post("/work_pools/pool/workers/heartbeat", name="worker")
    await post("/work_pools/pool/get_scheduled_flow_runs")
    for kind in ("flows", "flow_runs", "task_runs", "deployments", "work_pools", "artifacts", "variables"):
        await post(f"/{kind}/filter", flows={"tags": {"all_": ["nightly"]}})
        await post(f"/{kind}/count")
    await post("/logs/filter")
    period = {"history_start": "2025-01-01T00:00:00Z", "history_end": "2025-01-02T00:00:00Z"}
    await post("/flow_runs/history", **period, history_interval_seconds=3600)
    await client.get(f"/flow_runs/{run}/graph-v2")
    for path in (f"/flow_runs/{run}", f"/deployments/{made['id']}", f"/flows/{flow}", "/work_pools/pool"):
        await client.delete(path)


def _prefect(address: dict[str, str], recorder: Recorder) -> Iterator[str]:
    os.environ["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = _url(address, "sqlite+aiosqlite", "asyncpg")
    os.environ["PREFECT_SERVER_DATABASE_TIMEOUT"] = "600"
    import anyio
    import httpx
    from prefect.server.api.server import create_app
    from prefect.server.database.alembic_commands import alembic_upgrade

    async def serve():
        await anyio.to_thread.run_sync(alembic_upgrade)
        app = create_app(ephemeral=True)
        # Its queue of background work is left out, so that the statements have one order.
        ignore = Mock(return_value=AsyncMock())
        app.api_app.state.docket = AsyncMock(add=ignore, replace=ignore)
        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://testserver/api") as client:
            await _prefect_requests(client)

    asyncio.run(serve())
    yield "api"


def main(name: str, engine: str, address: str, out: str) -> None:
    recorder = Recorder(engine)

    @event.listens_for(Engine, "after_cursor_execute")
    def listen(connection, cursor, sql, parameters, context, many):
        many = isinstance(parameters, list) and parameters and isinstance(parameters[0], dict | tuple | list)
        for values in parameters if many else [parameters]:
            if connection.dialect.paramstyle == "pyformat":
                recorder.add_formatted(sql, values)
            elif isinstance(values, dict) and values:
                names = rf":({'|'.join(values)})\b"
                recorder.add_formatted(re.sub(names, r"%(\1)s", sql.replace("%", "%%")), values)
            else:
                inside = engine == "sqlite" and connection.connection.driver_connection.in_transaction
                recorder.add(sql, values, inside)

    def end_revision(self, step, update=HeadMaintainer.update_to_step):
        update(self, step)
        recorder.end_migration(Path(step.revision.path).stem)

    HeadMaintainer.update_to_step = end_revision
    for done in {"mlflow": _mlflow, "optuna": _optuna, "prefect": _prefect}[name](
        json.loads(address), recorder
    ):
        recorder.end_queries(done)
    save(recorder.recording, Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
    # Prefect's connections keep threads alive.
    os._exit(0)
