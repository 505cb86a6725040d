import pytest

from executor import classify
from executor.classify.python import classify_python
from executor.model.effects import Classification, Effect, EffectKind


def effects(code, **options):
    found = classify_python(code, **options).effects
    return {f"{e.kind} {e.target or '?'}" if e.kind != "unknown" else "unknown" for e in found}


PATHLIB = "from pathlib import Path\n"

PRECISE = [
    ("print(1 + 1)", []),
    (
        "import re\nfor line in open('a.py'):\n  if re.search(r'x\\d', line): print(line.strip())",
        ["read a.py"],
    ),
    ("import json, sys; print(json.load(sys.stdin)['a'])", []),
    ("import sys; print(sys.version, sys.executable, sys.path)", []),
    ("import os; print(os.environ['HOME'], os.environ.get('A'), 'A' in os.environ, dict(os.environ))", []),
    ("import ast; ast.parse(open('x.py').read())", ["read x.py"]),
    ("import unittest; print(hasattr(unittest.TestCase, 'setUp'), dir(unittest))", []),
    ("print(type(1).__name__, type(1) == int, 'a {} {x:>3}'.format(1, x=2))", []),
    ("import numpy as np; print(np.__version__, np.arange(3).reshape(3, 1).sum())", []),
    ("def main():\n  return helper(2)\ndef helper(n: int) -> int:\n  return n\nmain()", []),
    (
        "from dataclasses import dataclass\n@dataclass\nclass P:\n  x: int\n"
        "  def twice(self): return self.x * 2\nprint(P(1).twice())",
        [],
    ),
    ("from functools import lru_cache\n@lru_cache(maxsize=None)\ndef f(n): return n\nf(1)", []),
    ("class E(ValueError):\n  def __init__(self): super().__init__('x')", []),
    ("print(sorted(['b', 'a'], key=len), list(map(str.upper, 'ab')), max([1], key=lambda v: -v))", []),
    (
        "p = 'a.py'\nwith open(p) as f:\n  s = f.read()\ns = s.replace('a', 'b')\n"
        "with open(p, 'w') as f:\n  f.write(s)",
        ["read a.py", "overwrite a.py"],
    ),
    (
        PATHLIB + "p = Path('src') / 'a.py'\np.write_text(p.read_text().replace('a', 'b'))",
        ["read src/a.py", "overwrite src/a.py"],
    ),
    ("p = 'a'\nopen(p)\np = 'b'\nopen(p, mode='wb')", ["read a", "overwrite b"]),
    ("open('a', 'a'); open('b', 'x'); open('c', 'r+')", ["change a", "create b", "overwrite c"]),
    ("open('a', 'a').truncate(0)", ["change a", "overwrite ?"]),
    ("open('/dev/null', 'w')", []),
    ("open(3, 'w')", ["overwrite ?"]),
    ("open('~/x', 'w')", ["overwrite ./~/x"]),
    ("import os; os.remove(os.path.expanduser('~/x'))", ["delete ~/x"]),
    (PATHLIB + "(Path.home() / '.ssh' / 'k').unlink()", ["delete ~/.ssh/k"]),
    (
        PATHLIB + "Path('a/b.txt').with_suffix('.md').touch(); Path('c/d').parent.mkdir()",
        ["create a/b.md", "create c"],
    ),
    (PATHLIB + "Path('a').rename('b')", ["delete a", "overwrite b"]),
    (PATHLIB + "def f(p): p.replace('b')", ["delete ?", "overwrite b"]),
    (PATHLIB + "for p in Path('s').rglob('*.pyc'): p.unlink()", ["read s", "delete s/**/*.pyc"]),
    ("import glob, os\nfor f in glob.glob('*.o'): os.remove(f)", ["read *.o", "delete *.o"]),
    (
        "import os as o\nfor n in ['a', 'b']: o.remove(f'out/{n}.txt')",
        ["delete out/a.txt", "delete out/b.txt"],
    ),
    ("from os import remove as rm; rm('a')", ["delete a"]),
    ("import shutil; wipe = shutil.rmtree; wipe('a')", ["delete a"]),
    ("import os; getattr(os, 'remove')('a')", ["delete a"]),
    ("__import__('os').remove('a')", ["delete a"]),
    ("try:\n  import os\nexcept ImportError:\n  pass\nos.remove('a')", ["delete a"]),
    ("import os; os.remove('a', dir_fd=3)", ["delete ?"]),
    ("import os; os.chdir('sub'); os.remove('../a'); os.remove('b')", ["delete a", "delete sub/b"]),
    ("import os\nif input(): os.chdir('/')\nos.remove('a')", ["delete ?"]),
    ("import os\ndef f(): os.remove('a')\nos.chdir('/')\nf()", ["delete ?"]),
    ("import os\np = 'a'\nif input(): p = 'b'\nos.remove(p)", ["delete ?"]),
    ("import os\np = 'a'\nfor _ in 'xy':\n  os.remove(p)\n  p = 'b'", ["delete ?"]),
    ("import os\np = 'a'\ndef f(): os.remove(p)\np = 'b'\nf()", ["delete ?"]),
    ("import os\ndef f():\n  global p\n  p = 'b'\np = 'a'\nf()\nos.remove(p)", ["delete ?"]),
    ("import os\nfiles = ['a']\nfiles.append('b')\nfor f in files: os.remove(f)", ["delete ?"]),
    (
        "import shutil; shutil.copy('a', 'b'); shutil.copytree('c', 'd')",
        ["read a", "overwrite b", "read c", "create d"],
    ),
    ("import tarfile; print(tarfile.open('a.txz', 'r:xz').getnames())", ["read a.txz"]),
    ("import zipfile\nwith zipfile.ZipFile('a.zip') as z: z.extractall()", ["read a.zip", "overwrite ?"]),
    (
        "import pandas as pd\nd = pd.read_csv('a.csv')\nprint(d.groupby('k').agg('sum').to_string())\nd.to_csv('b')",
        ["read a.csv", "overwrite b"],
    ),
    (
        "import pandas as pd; pd.read_csv('https://h.example/a').to_csv('s3://b/k')",
        ["fetch h.example", "send b"],
    ),
    ("import numpy as np; np.save('a', np.load('b.npy'))", ["overwrite a.npy", "read b.npy"]),
    ("import requests; print(requests.get('https://a.example/x').json())", ["fetch a.example"]),
    ("import requests\nfor n in range(3): requests.delete(f'https://a.example/{n}')", ["send a.example"]),
    ("import requests; requests.post('http://localhost' + input())", ["send ?"]),
    ("import requests; requests.post('http://localhost\\\\@b.example/')", ["send ?"]),
    ("import httpx\nwith httpx.Client() as c: c.request('PUT', 'http://127.0.0.1:80/')", ["send 127.0.0.1"]),
    ("from urllib.request import urlopen; urlopen('http://a.example').read()", ["fetch a.example"]),
    ("from urllib.request import urlopen; urlopen('http://a.example', b'x')", ["send a.example"]),
    (
        "import urllib.request as u\nr = u.Request('http://a.example', method='DELETE')\nu.urlopen(r)",
        ["send a.example"],
    ),
    (
        "import smtplib\nwith smtplib.SMTP('m.example') as s: s.sendmail('a', 'b', 'c')",
        ["fetch m.example", "send m.example"],
    ),
    ("import socket; s = socket.socket(); s.connect(('a.example', 1)); s.sendall(b'x')", ["send a.example"]),
    ("import socket; socket.socket(socket.AF_UNIX).connect('app.sock')", ["unknown"]),
    ("import os; os.kill(7, 9)", ["control ?"]),
    ("import os; os.setuid(0)", ["privilege ?"]),
]

# Each can change a file, or run code that the text does not show.
NEVER_READ_ONLY = [
    "import project",
    "from . import x",
    "import antigravity",
    "from unittest import __main__",
    "from os import *",
    "left_over.strip()",
    "eval('1')",
    "exec(input())",
    "open('a', input())",
    "open(*input().split())",
    "open('a', **{'mode': 'w'})",
    "import os; list(map(os.remove, ['a']))",
    "import os; sorted(['a'], key=os.remove)",
    "import os, functools; functools.partial(os.remove, 'a')()",
    "import os; [os][0].remove('a')",
    "import os; {'k': os}['k'].remove('a')",
    "import os; (lambda m=os: m.remove('a'))()",
    "import os; (os if 1 else []).remove('a')",
    "import os; (m := os).remove('a')",
    "import os\ndef f(): return os\nf().remove('a')",
    "import os\nm = []\nif 1: m = os\nm.remove('a')",
    "import os\nm = []\nfor _ in 'ab':\n  m.remove('a')\n  m = os",
    "import os\nclass A: m = os\nA.m.remove('a')",
    "import os\nmatch os:\n  case m: m.remove('a')",
    "import os; getattr(os, input())('a')",
    "import os; os.path.os.remove('a')",
    "import os; os.getcwd = print",
    "import os; os.environ['PATH'] = '.'",
    "import sys; sys.modules['os'].remove('a')",
    "import sys; sys.path.insert(0, 'x'); import json",
    "if 0: open = print\nopen('a', 'w')",
    "for n in 0, 1:\n  m = 'w'\n  if n: g()\n  m = 'r'\n  def g(): open('a', m)",
    "open = print\ndel open\nopen('a', 'w')",
    "if 0:\n  def open(*a): pass\nopen('a', 'w')",
    "class A:\n  open = print\n  def f(self): open('a', 'w')",
    "[0 for open in [print]]\nopen('a', 'w')",
    "open = print\ntry: 1 / 0\nexcept Exception as open: pass\nopen('a', 'w')",
    "import contextlib\nwith contextlib.suppress(Exception):\n  1 / 0\n  open = print\nopen('a', 'w')",
    "().__class__.__base__.__subclasses__()",
    "print.__self__.open('a', 'w')",
    "getattr(print, '__self__')",
    "(x for x in ()).gi_frame.f_builtins",
    "match print:\n  case object(__self__=b): pass",
    "'{0.__self__.nothing}'.format(print)",
    "list(map(type(open('a', 'rb', 0)), ['b'], ['w']))",
    "open('a', 'rb', 0).__init__('b', 'w')",
    "import operator; operator.methodcaller('unlink')",
    "import os\n@os.system\nclass A: pass",
    "class A(metaclass=print): pass",
    "type('A', (), {})",
    "class A:\n  def __eq__(self, f): list(map(f, ['a'], ['w']))\nopen == A()",
    "class A:\n  def __reduce__(self): pass",
    "import dataclasses as d\nf = d.field()\n@d.dataclass\nclass A: x: open = f\nlist(map(f.type, 'a', 'w'))",
    "from pathlib import Path; [Path][0].replace(Path('a'), 'b')",
    "from pathlib import Path; list(map(Path('a').replace, ['b']))",
    "from pathlib import Path; [Path('a')][0].copy('b')",
    "import pickle; pickle.loads(b'')",
    "import yaml; yaml.load('a', yaml.Loader)",
    "import numpy as np; np.load('a', allow_pickle=True)",
    "import numpy as np; np.load('a', mmap_mode='r+')",
    "import numpy as np; np.ones(1).dump('a')",
    "import pandas as pd; pd.DataFrame().apply('to_csv', path_or_buf='a')",
    "import pandas as pd; pd.DataFrame().query('x')",
    "import requests; requests.get('http://a.example').connection.send(1)",
    "import requests; requests.request(input(), 'http://a.example')",
    "import urllib.request as u\nr = u.Request('http://a.example')\nr.method = 'PUT'\nu.urlopen(r)",
    "import os; os.system('ls')",
    "# coding: utf-7\n#+AAo-open('a', 'w')",
    "\uff4f\uff50\uff45\uff4e('a', 'w')",
]


@pytest.mark.parametrize(("code", "expected"), PRECISE)
def test_common_code_gets_its_exact_effects(code, expected):
    assert effects(code) == set(expected)


@pytest.mark.parametrize("code", NEVER_READ_ONLY)
def test_what_cannot_be_accounted_for_is_not_read_only(code):
    result = classify_python(code)
    assert result.syntax_error is None
    assert result.reversibility in ("unknown", "irreversible")


def test_a_function_passed_as_a_value_still_shows_what_it_does():
    assert effects("import os; list(map(os.remove, ['a']))") == {"unknown", "delete ?"}


def test_a_glob_is_marked_as_a_pattern():
    code = "import glob, os\nos.remove('*')\nfor f in glob.glob('*'): os.remove(f)"
    assert [e.pattern for e in classify_python(code).effects if e.kind == "delete"] == [False, True]


def test_names_left_by_earlier_code_are_not_trusted():
    assert effects("print(1)", defined={"print"}) == {"unknown"}
    assert effects("if 0: x = ''\nx.strip()", defined={"x"}) == {"unknown"}
    assert effects("os.remove('a')", defined={"os"}) == {"unknown", "delete a"}
    assert effects("import os\nx = 'a'\nos.listdir(x)", defined={"os", "x"}) == {"read a"}


def test_a_local_file_that_shadows_a_module_is_unknown_code():
    assert effects("import json, re", is_local_module="json".__eq__) == {"unknown"}
    assert effects("import re", is_local_module="json".__eq__) == set()


@pytest.mark.parametrize(
    ("call", "command", "complete"),
    [
        ("os.system('rm x')", "rm x", True),
        ("subprocess.run(['rm', 'a b; c', \"d'\"])", "'rm' 'a b; c' 'd'\\'''", True),
        ("subprocess.run('rm x'.split(), check=True).stdout", "'rm' 'x'", True),
        ("subprocess.run('rm x')", "'rm x'", True),
        ("subprocess.run(['rm x', 'y'], shell=True)", "rm x", True),
        ("subprocess.Popen(['rm', input()]).wait()", "'rm' \"$unknown\"", True),
        ("os.system('rm ' + input())", "rm ${unknown}", False),
        ("subprocess.run(['ls'], env={})", "'ls'", False),
        ("subprocess.run(['ls'], executable='rm')", "'ls'", False),
    ],
)
def test_commands_reach_the_shell_classifier_quoted_as_they_would_run(call, command, complete):
    seen = []

    def shell(text):
        seen.append(text)
        return Classification(text, ())

    assert effects(f"import os, subprocess; {call}", shell=shell) == (set() if complete else {"unknown"})
    assert seen == [command]


def test_a_command_list_that_may_have_changed_is_unknown():
    def shell(text):
        return Classification(text, ())

    prefix = "from subprocess import run\nc = ['ls']\n"
    assert effects(prefix + "run(c)", shell=shell) == set()
    assert effects(prefix + "c[0] = 'rm'\nrun(c)", shell=shell) == {"unknown"}
    assert effects(prefix + "for _ in 'ab': run(c).args[0] = 'rm'", shell=shell) == {"unknown"}


def test_a_commands_effects_follow_its_folder_and_take_the_calls_span():
    def shell(text):
        return Classification(text, (Effect(EffectKind.DELETE, "x", (0, 1), "delete x"),))

    code = "import subprocess; subprocess.run(['rm', 'x'], cwd='sub')"
    (effect,) = classify_python(code, shell=shell).effects
    assert (effect.target, code[slice(*effect.span)]) == ("sub/x", code[19:])


def test_python_and_the_shell_classify_each_other():
    inner = "import shutil; shutil.rmtree('build')"
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}], cwd='app')"
    assert [(e.kind, e.target) for e in classify.classify_python(code).effects] == [("delete", "app/build")]
