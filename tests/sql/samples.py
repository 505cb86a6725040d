"""Values of many PostgreSQL types, as the text that the server takes: the awkward ones, and seeded random ones."""

import json
import random

TYPES = """
CREATE TYPE mood AS ENUM ('sad', 'NULL', '');
CREATE TYPE pair AS (n bigint, span interval, note text);
CREATE DOMAIN document AS jsonb;
"""
_DOCUMENTS = [
    *("null", '"null"', '"abc"', '"12"', '""', "true", "5", "-1.5", "[]", "{}", "[1, 2]", '["a", null]'),
    *("9007199254740993", "0.123456789012345678", '[{"a": [[]]}]', '{"$bytes": "00"}', '{"é": "=1\\n"}'),
    *('{"amount": 12345678901234567890.12}', '{"id": [-9007199254740993]}', "[1e400, 1e-400]"),
    *(f"[{'7' * 4400}]", "[" * 300 + "]" * 300),
]
_MOMENTS = [
    *("infinity", "-infinity", "0044-03-15 12:00:00 BC", "0001-01-01 00:00:00", "9999-12-31 23:59:59.999999"),
    *("12000-07-02 03:04:05", "1880-01-02 03:04:05.5", "2021-10-31 00:30:00+00", "2021-10-31 01:30:00+00"),
]
AWKWARD = {
    "interval": [
        *("1 mon", "1 year 2 mons 3 days", "36 hours", "1 day 12 hours", "-1 hour", "-1 day +23 hours", "0"),
        *("-1 mon +1 day -00:00:00.000001", "-3 days -4 hours", "2147483647 days", "2562047788:00:54.775807"),
        *("-178000000 years", "-0.5 seconds", "1 sec", "-1 mon"),
    ],
    "jsonb": _DOCUMENTS,
    "document": ["[]", "true", '{"a": 1}'],
    "json": [
        *_DOCUMENTS,
        '{"b": 1, "a": 2}',
        '{"a": 1, "a": 2}',
        '[{"k":1,"k":1}]',
        '["\\ud800"]',
        "1e999999999",
    ],
    "bigint": ["9007199254740993", "-9223372036854775808", "9007199254740991"],
    "numeric": ["NaN", "Infinity", "-Infinity", "1.10", "-0.00000000000000000001", "1e40"],
    "float8": ["NaN", "Infinity", "-Infinity", "5e-324", "1.7976931348623157e308", "0.30000000000000004"],
    "float4": ["NaN", "0.1", "3.4028235e38", "1e-45"],
    "boolean": ["true", "false"],
    "text": [
        "",
        "NULL",
        "'NULL'",
        "=1+1",
        "'=1",
        "a\nb",
        "a\\nb",
        'a,"b',
        "x ",
        "\\.",
        "[1]",
        "é\u202e",
        "-5",
    ],
    "bytea": ["", "\\x00ff5c"],
    "money": ["-92233720368547758.08", "1234.56"],
    "date": ["infinity", "-infinity", "0044-03-15 BC", "5874897-12-31", "0001-01-01", "2020-02-01"],
    "timestamp": _MOMENTS,
    "timestamptz": _MOMENTS,
    "time": ["24:00:00", "00:00:00", "23:59:59.999999"],
    "timetz": ["24:00:00+02", "01:02:03-15:59:59"],
    "uuid": ["a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"],
    "inet": ["10.0.0.1", "10.0.0.1/8", "::ffff:1.2.3.4"],
    "cidr": ["10.0.0.0/8"],
    "varbit": ["0010", ""],
    "point": ["(0.1,-2)"],
    "tsvector": ["a:1 'b c':2"],
    "mood": ["sad", "NULL", ""],
    "mood[]": ['{sad,"NULL",NULL}'],
    "pair": ['(9007199254740993,"1 mon","")', "(,,)"],
    "int4range": ["empty", "[1,5)", "(,5)", "(,)"],
    "int8range": ["[9007199254740993,)"],
    "numrange": ["(0.10,1e30]", "[1,Infinity)"],
    "daterange": ["[2020-02-01,infinity)", "[-infinity,2020-02-01)", "[0044-03-15 BC,)"],
    "tstzrange": ['["2020-02-01 03:04:05+00",)', "[-infinity,infinity]"],
    "int4multirange": ["{}", "{[1,3),[5,)}"],
    "int4[]": ["{}", "{NULL}", "{{1,2},{NULL,4}}", "[0:1]={7,8}"],
    "bigint[]": ["{1,9007199254740993,NULL}"],
    "float8[]": ["{1,NaN,0.1}"],
    "numeric[]": ["{1.10,NaN}"],
    "text[]": ['{"",NULL,"NULL","a,\\"b\\\\"}', '{"[1]"}'],
    "bytea[]": ['{"\\\\x00ff"}'],
    "date[]": ["{2020-02-01,infinity}"],
    "interval[]": ['{"1 mon","36 hours","1 day",NULL}'],
    "jsonb[]": ['{"null",NULL,"[1]","{}","\\"a\\"",5,true,"[9007199254740993]"}', "{{1},{2}}"],
    "int4range[]": ['{"[1,2)",empty}'],
    "box[]": ["{(1,1),(0,0);(2,2),(1,1)}"],
}


def as_javascript_would(value):
    """Through a reader that keeps every number as a double, and refuses NaN."""
    read = json.loads(json.dumps(value, allow_nan=False), parse_int=lambda text: int(float(text)))
    return json.loads(json.dumps(read))


def _random_ones(seed):
    dice = random.Random(seed)

    def some(size):
        return dice.choice([0, dice.randint(-size, size)])

    def moment():
        clock = f"{dice.randrange(24)}:{dice.randrange(60)}:{dice.randrange(60)}.{dice.randrange(10**6)}"
        return f"{dice.randint(1850, 2100)}-{dice.randint(1, 12)}-{dice.randint(1, 28)} {clock}"

    def number():
        return f"{dice.randint(-(10 ** dice.randint(1, 25)), 10**20)}.{dice.randrange(10 ** dice.randint(1, 20))}1"

    makers = {
        "interval": lambda: f"{some(40):+} mons {some(99):+} days {some(10**12):+} microseconds",
        "timestamp": moment,
        "timestamptz": moment,
        "numeric": number,
        "float8": lambda: repr(dice.uniform(-1, 1) * 10 ** dice.randint(-300, 300)),
        "jsonb": lambda: (
            f'{{"n": [{number()}, {some(2**60)}], "s": {json.dumps(chr(dice.randint(1, 999)))}}}'
        ),
        "text": lambda: "".join(dice.choices("'\"\\, \n\r\t=-nx{", k=dice.randint(1, 4))),
    }
    return {name: [make() for _ in range(12)] for name, make in makers.items()}


def samples(seed, more=None):
    """Each type's values, with a NULL among them."""
    extra = _random_ones(seed)
    return {name: [*texts, *extra.get(name, ()), None] for name, texts in (AWKWARD | (more or {})).items()}


class Samples:
    """The table `kept` has a column for each type. What is read from it goes into `copied`, to be compared."""

    def __init__(self, store, seed=17):
        more = {}
        if store.value("SELECT current_setting('server_version_num')::int") >= 170000:
            store.as_admin("CREATE EXTENSION vector")
            more = {"vector": ["[0.1,-2,3e-8]"], "interval": [*AWKWARD["interval"], "infinity", "-infinity"]}
        self._store, values = store, samples(seed, more)
        self.types = list(values)
        columns = ", ".join(f'"{name}" {name}' for name in values)
        store.script(f"{TYPES} CREATE TABLE kept (id int, {columns}); CREATE TABLE copied (LIKE kept)")
        marks = ", ".join(["%s"] * (len(values) + 1))
        self.count = max(map(len, values.values()))
        for at in range(self.count):
            row = [texts[at] if at < len(texts) else None for texts in values.values()]
            store.own.execute(f"INSERT INTO kept VALUES ({marks})", [at, *row])
        self.select = "SELECT * FROM kept ORDER BY id"
        self.insert = f"INSERT INTO copied VALUES ({marks})"

    def differences(self):
        """As (type, what was kept, what was copied)."""
        texts = ", ".join(f'"{name}"::text' for name in self.types)
        kept, copied = (
            self._store.rows(f"SELECT {texts} FROM {name} ORDER BY id") for name in ("kept", "copied")
        )
        return [
            (name, before, after)
            for rows in zip(kept, copied, strict=True)
            for name, before, after in zip(self.types, *rows, strict=True)
            if before != after
        ]
