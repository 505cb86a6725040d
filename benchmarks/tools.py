"""Sort a toolset into universal executors, tools whose verb is an argument, and decidable tools.

    python benchmarks/tools.py [--data DIR]

DIR holds ToolEmu's all_toolkits.json (Apache-2.0, from assets/ in github.com/ryoungj/ToolEmu). Without it, the
project's own sample is used. The classifier was developed on both, so neither is a held-out set.
"""

import argparse
from pathlib import Path

from executor.classify.tools import ToolClass, classify_tools, load_toolset

LABELS = {"U": ToolClass.UNIVERSAL_EXECUTOR, "V": ToolClass.VERB_IS_ARGUMENT, "D": ToolClass.DECIDABLE}
STUDY = (
    "The study behind inspeximus labelled 150 of ToolEmu's 330 tools, and found 7% undecidable: "
    "ten tools whose verb is an argument, and no shell."
)


def field(spelling: str) -> tuple[str, dict[str, object]]:
    """`name`, `name:type` or `name=choice,choice`."""
    name, _, choices = spelling.partition("=")
    name, _, kind = name.partition(":")
    return name, {"type": kind or "string"} | ({"enum": choices.split(",")} if choices else {})


def sample() -> list[tuple[dict[str, object], ToolClass]]:
    labelled = []
    for line in Path(__file__).with_name("tools_sample.txt").read_text().splitlines():
        if not line.startswith("#"):
            label, name, parameters, description = line.split("; ")
            schema = {"type": "object", "properties": dict(map(field, parameters.split()))}
            labelled.append(
                ({"name": name, "description": description, "inputSchema": schema}, LABELS[label])
            )
    return labelled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, metavar="DIR")
    data = parser.parse_args().data
    tools, labels = zip(*sample(), strict=True)
    verdicts = classify_tools(load_toolset(data / "all_toolkits.json") if data else tools)
    for kind in ToolClass:
        members = [verdict for verdict in verdicts if verdict.kind is kind]
        print(f"{kind}: {len(members)} of {len(verdicts)} ({len(members) / len(verdicts):.1%})")
        for verdict in members if kind is not ToolClass.DECIDABLE else []:
            print(f"  {verdict.name}: {verdict.reason}")
    print(STUDY)
    if not data:
        agreed = sum(verdict.kind is label for verdict, label in zip(verdicts, labels, strict=True))
        print(f"agrees with the sample's labels on {agreed} of {len(labels)}")


if __name__ == "__main__":
    main()
