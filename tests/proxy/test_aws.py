"""boto3, in a real sandbox and on the wire, against moto behind a server that checks every signature."""

import hashlib
import hmac
import json
import re
import shutil
from pathlib import Path
from urllib.parse import quote, unquote

import pytest

import executor
from executor.proxy.aws_models import AwsOperation
from tests.proxy.fixtures import NETWORKED
from tests.support import told, write

KEY_ID, SECRET, SESSION = "AKIAEXAMPLEEXAMPLE00", "example/secret+key0123456789", "example-session-token"
LINES = ('preset = "aws"', 'credential = { env = "AWS_SECRET_ACCESS_KEY", unknown_code = true }')
SQS, S3 = "https://sqs.us-east-1.amazonaws.com", "https://s3.amazonaws.com"


def is_signed(arrival):
    """SigV4, written from its specification."""
    found = re.search(
        r"Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)", arrival.headers["authorization"]
    )
    key_id, scope, names, signature = found.groups()
    path, _, query = arrival.target.partition("?")
    pairs = sorted(
        [quote(unquote(part), "") for part in item.partition("=")[::2]] for item in query.split("&") if item
    )
    payload = arrival.headers["x-amz-content-sha256"]
    canonical = [
        arrival.method,
        path if "/s3/" in scope else quote(path),
        "&".join(map("=".join, pairs)),
        "".join(f"{name}:{arrival.headers[name]}\n" for name in names.split(";")),
        names,
        payload,
    ]
    key = f"AWS4{SECRET}".encode()
    digest = hashlib.sha256("\n".join(canonical).encode()).hexdigest()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{arrival.headers['x-amz-date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    is_whole = "UNSIGNED" in payload or payload == hashlib.sha256(arrival.body).hexdigest()
    return is_whole and (key_id, signature, arrival.headers["x-amz-security-token"]) == (
        KEY_ID,
        key.hex(),
        SESSION,
    )


@pytest.fixture(autouse=True)
def keys(own_settings, monkeypatch):
    for name, value in (("ACCESS_KEY_ID", KEY_ID), ("SECRET_ACCESS_KEY", SECRET), ("SESSION_TOKEN", SESSION)):
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def cloud(serve, application):
    names = ["*.us-east-1.amazonaws.com", "*.amazonaws.com", "*.s3.amazonaws.com"]
    return serve(
        lambda arrival: application(arrival) if is_signed(arrival) else (403, {}, b"bad"), names=names
    )


def moto():
    from moto.server import create_backend_app

    clients = {service: create_backend_app(service).test_client() for service in ("sqs", "s3")}

    def application(arrival):
        client = clients["sqs" if arrival.headers["host"].startswith("sqs") else "s3"]
        base = f"https://{arrival.headers['host']}"
        reply = client.open(
            arrival.target, base, method=arrival.method, headers=arrival.headers, data=arrival.body
        )
        return reply.status_code, {name.title(): value for name, value in reply.headers}, reply.data

    return application


SCRIPT = """
import boto3, botocore.config, io, sys, urllib.request
config = botocore.config.Config(retries={"mode": "standard", "max_attempts": 3})
sqs, s3, sts = (boto3.client(name, config=config) for name in ("sqs", "s3", "sts"))
def attempt(call, *arguments, **options):
    try:
        return call(*arguments, **options) or "done"
    except Exception as error:
        return print(error) or None
"""


def other_services(folder, names):
    return [n for n in names if folder.endswith("/data") and "." not in n and n not in ("s3", "sqs", "sts")]


def test_boto3_in_a_sandbox(serve, entry, project, policy_file):
    for name in ("boto3", "botocore", "s3transfer", "jmespath", "dateutil", "urllib3"):
        source = Path(__import__(name).__file__).parent
        shutil.copytree(source, project / name, ignore=other_services)
    write(project, {"six.py": Path(__import__("six").__file__).read_text()})
    server = cloud(serve, moto())
    policy = policy_file(NETWORKED + entry("https://*.amazonaws.com", server, *LINES))
    with executor.Sandbox(project, policy, "bubblewrap") as box:

        def approved_once(code):
            before, first = len(server.log), box.run_python(code)
            assert len(server.log) == before and first.requests[-1].approvable, first
            box.approve(first.requests[-1])
            result = box.run_python(code)
            assert all(request.status == 200 for request in result.requests), result
            return result

        assert box.run_python(SCRIPT).exit_code == 0
        approved_once("queue = attempt(sqs.create_queue, QueueName='jobs')")
        send = "attempt(sqs.send_message, QueueUrl=queue['QueueUrl'], MessageBody='hi')"
        assert [request.operation for request in approved_once(send).requests] == ["sqs:SendMessage"]
        assert "sqs:SendMessage" in told(box.run_python(send))
        count = "sqs.get_queue_attributes(QueueUrl=queue['QueueUrl'], AttributeNames=['All'])['Attributes']"
        assert box.run_python(f"{count}['ApproximateNumberOfMessages']").stdout == "'1'\n"

        approved_once("attempt(s3.create_bucket, Bucket='files')")
        approved_once("attempt(s3.put_object, Bucket='files', Key='a/../b c', Body=b'content')")
        assert server.log[-1].headers["x-amz-content-sha256"].startswith("STREAMING-UNSIGNED")
        parts = approved_once("attempt(s3.upload_fileobj, io.BytesIO(bytes(9 << 20)), 'files', 'big')")
        assert len(parts.requests) == 4
        link = "s3.generate_presigned_url('get_object', {'Bucket': 'files', 'Key': 'a/../b c'})"
        assert box.run_python(f"urllib.request.urlopen({link}).read()").stdout == "b'content'\n"

        before, minted = (
            len(server.log),
            box.run_python("attempt(sts.get_session_token); print(__import__('os').environ)"),
        )
        assert len(server.log) == before and not minted.requests[0].approvable
        assert not any(secret in json.dumps(minted.to_dict()) for secret in (KEY_ID, SECRET, SESSION))


def signing_as(service, **more):
    scope = f"executor-placeholder/20260101/us-east-1/{service}/aws4_request"
    return {"Authorization": f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=host, Signature=0", **more}


def rpc(service, target):
    return signing_as(
        service, **{"X-Amz-Target": f"Any.{target}", "Content-Type": "application/x-amz-json-1.0"}
    )


def test_the_operation_is_told_from_wherever_it_is_named(rig, entry, serve):
    server = cloud(serve, lambda arrival: (200, {}, b""))
    client = rig(entry("https://*.amazonaws.com", server, *LINES)).grant()
    for expected, method, url, body, headers in [
        ("read", "POST", f"{SQS}/", b"{}", rpc("sqs", "ListQueues")),
        ("read", "POST", f"{SQS}/", b"Action=GetCallerIdentity", signing_as("sts")),
        ("read", "GET", f"{S3}/b?list-type=2&prefix=a%20b", None, signing_as("s3")),
        ("read", "GET", f"{SQS}/2015-03-31/functions/a%3Ab/configuration", None, signing_as("lambda")),
        ("read", "POST", f"{SQS}/", b'{"Name": "a"}', rpc("ssm", "GetParameter")),
        ("write", "POST", f"{SQS}/", b"{}", rpc("sqs", "ReceiveMessage")),
        ("write", "GET", f"{SQS}/?Action=DeleteQueue", None, signing_as("sqs")),
        ("write", "GET", f"{SQS}/?Action=DeleteQueue", None, {}),
        ("write", "POST", f"{SQS}/?Action=ListQueues", b"Action=DeleteQueue", signing_as("sqs")),
        ("write", "POST", f"{SQS}/", b"Action=DeleteQueue", rpc("sqs", "ListQueues")),
        ("write", "POST", f"{SQS}/", b"Action=ListNothing", signing_as("sqs")),
        ("write", "DELETE", f"{S3}/b/k?Action=ListBuckets", None, rpc("s3", "ListBuckets")),
        ("write", "POST", f"{S3}/b/k?select&select-type=2&uploads", b"", signing_as("s3")),
        ("write", "POST", f"{SQS}/2015-03-31/functions/f/invocations", b"", signing_as("lambda")),
        ("write", "GET", f"{SQS}/", None, signing_as("no-such-service")),
        ("denied", "POST", f"{SQS}/", b"{}", rpc("secretsmanager", "GetSecretValue")),
        ("denied", "POST", f"{SQS}/", b'{"WithDecryption": true}', rpc("ssm", "GetParameter")),
        ("denied", "GET", "https://b.s3.amazonaws.com/?session", None, signing_as("s3express")),
    ]:
        client.ask(method, url, body, headers)
        last = client.last
        assert ("read" if last.status == 200 else "write" if last.approvable else "denied") == expected, last
    assert len(server.log) == 5


def test_operations_that_hand_out_credentials():
    minting = (
        "sts:AssumeRole sts:GetFederationToken iam:CreateAccessKey ecr:GetAuthorizationToken kms:Decrypt "
    )
    minting += "sso:GetRoleCredentials cognito-idp:DescribeUserPoolClient codeartifact:GetAuthorizationToken"
    harmless = "sts:GetCallerIdentity iam:ListAccessKeys secretsmanager:ListSecrets s3:GetObject"
    for names, expected in ((minting, True), (harmless, False)):
        assert [name for name in names.split() if AwsOperation(*name.split(":")).mints != expected] == []


def test_the_aws_programs_words_bind_its_approval(rig, entry, serve):
    server = cloud(serve, lambda arrival: (200, {}, b""))
    made = rig(entry("https://*.amazonaws.com", server, *LINES))
    client = made.grant("aws sqs send-message --region us-east-1 --queue-url q --message-body hi")
    tries = [("SendMessage", "bye"), ("DeleteQueue", "hi"), ("SendMessage", "hi"), ("SendMessage", "hi")]
    sent = [
        client.status("POST", f"{SQS}/", json.dumps({"QueueUrl": "q", "MessageBody": text}), rpc("sqs", name))
        for name, text in tries
    ]
    assert sent == [403, 403, 200, 403]
    client = made.grant("aws rds delete-db-instance --db-instance-identifier x --no-delete-automated-backups")
    form = "Action=DeleteDBInstance&Version=2014-10-31&DBInstanceIdentifier=x&DeleteAutomatedBackups="
    tries = ["true", "false&SkipFinalSnapshot=true", "false"]
    assert [client.status("POST", f"{SQS}/", form + end, signing_as("rds")) for end in tries] == [
        403,
        403,
        200,
    ]
    client = made.grant("aws s3 cp notes.txt s3://b/dir/")
    tries = [f"{S3}/b/dir/other", f"{S3}/b/dir/notes.txt?acl", "https://b.s3.amazonaws.com/dir/notes.txt"]
    assert [client.status("PUT", url, b"x", signing_as("s3")) for url in tries] == [403, 403, 200]


def test_keys_from_a_file_or_a_command_and_none_for_unknown_code(rig, entry, serve, outside, monkeypatch):
    server = cloud(serve, lambda arrival: (200, {}, b""))
    section = (
        f"[work]\naws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}\naws_session_token={SESSION}\n"
    )
    printed = json.dumps({"AccessKeyId": KEY_ID, "SecretAccessKey": SECRET, "SessionToken": SESSION})
    commands = ("aws s3 ls", ".venv/bin/aws s3 ls", "aws s3 ls; make", "make")
    write(outside, {"keys": section, "printed": printed})
    for source in (f'file = "{outside}/keys", section = "work"', f'command = ["cat", "{outside}/printed"]'):
        made = rig(entry("https://*.amazonaws.com", server, LINES[0], f"credential = {{ {source} }}"))
        statuses = [made.grant(c).status("GET", f"{S3}/", None, signing_as("s3")) for c in commands]
        assert statuses == [200, 200, 403, 403]
    assert len(server.log) == 4
