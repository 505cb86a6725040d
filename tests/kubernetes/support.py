"""The test cluster, as its administrator sees it."""

import json
import os
import subprocess
from contextlib import contextmanager

from tests.support import eventually


def kubectl(*arguments, document=None):
    text = document and json.dumps(document)
    done = subprocess.run(["kubectl", *arguments], input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


class Namespace:
    def __init__(self, name):
        self.name = name
        self.settings = f'[kubernetes]\nnamespace = "{name}"\n'

    def kubectl(self, *arguments, document=None):
        return kubectl("--namespace", self.name, *arguments, document=document)

    def pods(self):
        return {
            pod["metadata"]["name"]: pod
            for pod in json.loads(self.kubectl("get", "pods", "-o", "json"))["items"]
        }


@contextmanager
def new_namespace():
    namespace = Namespace(f"test-{os.urandom(4).hex()}")
    kubectl("create", "namespace", namespace.name)
    try:
        eventually(lambda: namespace.kubectl("get", "serviceaccounts", "-o", "name"), 60)
        yield namespace
    finally:
        kubectl("delete", "namespace", namespace.name, "--wait=false")
