"""Placing SQL's effects under the gate's rules: first by the text and the catalogue, then by the true counts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from executor.model.effects import Effect, EffectKind, Reversibility
from executor.model.plan import Fact, Plan, Rule
from executor.model.rows import TableCount, describe_counts
from executor.model.sql import Statement, StatementKind
from executor.policy.schema import Limits
from executor.sql.engine import ROW_WRITES, CatalogueFindings, Risk
from executor.sql.script import RunnableScript

# A smaller table may be changed whole with no question.
_SMALL_TABLE = 100
_QUERIES = ROW_WRITES | {StatementKind.READ}
_CAPTURED = {Risk.HOLDS: EffectKind.CHANGE, Risk.WRITES_ROWS: EffectKind.OVERWRITE}
_BEYOND = "That reaches past the database, where nothing can be undone. Ask the user to run this step."
_RIGHTS = "Roles and privileges are the user's to change. Ask them to run this step."
_READS_BEYOND = "That reads from outside the database, where nothing contains it."
_UNCONTAINED = "With the roles that `executor sql setup` prints, this would run with no question."
_SMALLER = "If that is more than was meant, narrow the statement."


def _is_call(statement: Statement, effect: Effect) -> bool:
    """Whether this stands for a function that a definition calls, as in a default or an index."""
    return effect.target is not None and statement.kind in (StatementKind.CREATE, StatementKind.ALTER)


@dataclass(slots=True)
class Placement:
    facts: list[Fact] = field(default_factory=list)
    # It runs in a read-only transaction.
    reads_only: bool = True
    # Why it may not be run and rolled back, as a dry run or to learn its counts.
    lasting: str = ""
    # Nothing that it runs can reach past the database, or leave anything on the connection.
    plain: bool = True
    advances_sequences: bool = False
    runs_at_commit: bool = False
    breaks_read_only: bool = False

    def add(self, later: "Placement") -> None:
        self.facts += later.facts
        self.reads_only &= later.reads_only
        self.lasting = self.lasting or later.lasting
        self.plain &= later.plain
        self.advances_sequences |= later.advances_sequences
        self.runs_at_commit |= later.runs_at_commit

    def add_lasting(self, fact: Fact) -> None:
        self.facts.append(fact)
        self.reads_only = self.plain = False
        self.lasting = self.lasting or fact.effect.reason

    def add_change(self, effect: Effect, gap: str) -> None:
        self.reads_only = False
        reversible = effect.reversibility is Reversibility.REVERSIBLE
        covered = Rule.REVERSIBLE_CHANGE if reversible else Rule.UNDOABLE_CHANGE
        self.facts.append(Fact(effect, Rule.UNCOVERED_CHANGE if gap else covered, gap))

    def add_effect(self, statement: Statement, effect: Effect, gap: str) -> None:
        kind = effect.kind
        if kind is EffectKind.READ:
            self.facts.append(Fact(effect, Rule.LOCAL_READ))
        elif kind is EffectKind.SEND:
            self.add_lasting(Fact(effect, Rule.EXTERNAL_WRITE, advice=_BEYOND))
        elif kind is EffectKind.PRIVILEGE:
            self.add_lasting(Fact(effect, Rule.PRIVILEGE, advice=_RIGHTS))
        elif kind is EffectKind.FETCH:
            # Unlike a shell's, this read cannot be run with the network taken away.
            self.add_lasting(Fact(effect, Rule.UNCOVERED_CHANGE, advice=_READS_BEYOND))
        elif kind is EffectKind.UNKNOWN and (statement.kind in _QUERIES or _is_call(statement, effect)):
            # The catalogue judges every function by itself, and the engine enforces the rest.
            if effect.target is None:
                self.facts.append(Fact(effect, Rule.UNKNOWN_CODE))
        elif kind in (EffectKind.UNKNOWN, EffectKind.CONTROL):
            self.add_lasting(Fact(effect, Rule.UNCOVERED_CHANGE))
        else:
            self.add_change(effect, gap)


def place(script: RunnableScript, survey: CatalogueFindings) -> Placement:
    placement = Placement(lasting=survey.lasting, advances_sequences=survey.advances_sequences)
    placement.runs_at_commit = survey.runs_at_commit
    is_alone = script.alone and not survey.runs_at_commit
    gap = survey.gap or ("it commits by itself" if is_alone else "")
    for statement in script.statements:
        effects = statement.effects
        if statement.kind is not StatementKind.READ:
            placement.plain &= statement.kind in ROW_WRITES
            if all(effect.kind in (EffectKind.READ, EffectKind.UNKNOWN) for effect in effects):
                effects += (Effect(EffectKind.OVERWRITE, None, statement.span, f"run {statement.command}"),)
        for effect in effects:
            placement.add_effect(statement, effect, gap)
    for risk, reason, span in survey.hazards:
        effect = Effect(EffectKind.UNKNOWN, None, span, reason)
        if risk is Risk.STALLS:
            placement.facts.append(Fact(effect, Rule.UNKNOWN_CODE))
        elif risk in _CAPTURED:
            placement.add_change(effect._replace(kind=_CAPTURED[risk]), gap)
        elif risk is Risk.WRITES:
            placement.facts.append(Fact(effect, Rule.UNCOVERED_CHANGE, "the text does not show this write"))
            placement.reads_only = placement.plain = False
        elif risk is Risk.UNTRUSTED:
            placement.facts.append(Fact(effect, Rule.UNCOVERED_CHANGE, advice=_UNCONTAINED))
            placement.lasting, placement.plain = placement.lasting or reason, False
        else:
            placement.add_lasting(Fact(effect, Rule.UNCOVERED_CHANGE, advice="Undo cannot cover that."))
    if is_alone:
        placement.reads_only = placement.plain = False
        placement.lasting = placement.lasting or "commit by itself"
    return placement


def _effect_of(count: TableCount, span: tuple[int, int], of: int | None = None) -> Effect:
    verbs = (("insert", count.inserted), ("update", count.updated), ("delete", count.deleted))
    doing = " and ".join(f"{verb} {number:,}" for verb, number in verbs if number)
    rows = f"of the {of:,} rows of" if of else "row of" if count.total == 1 else "rows of"
    kind = (
        EffectKind.DELETE if count.deleted else EffectKind.OVERWRITE if count.updated else EffectKind.CREATE
    )
    return Effect(kind, count.table, span, f"{doing} {rows} {count.table}")


def _large(
    counts: Sequence[TableCount], size: Callable[[str, int], int], limits: Limits, span: tuple[int, int]
) -> Iterator[Fact]:
    # An approval is for equal facts, so each of these carries every count.
    everything = f"; in all, {describe_counts(counts)}" if len(counts) > 1 else ""
    share, found = limits.sql_write_share, False
    for count in counts:
        touched = count.updated + count.deleted
        if touched > share * _SMALL_TABLE:
            # Counting further than this could not change the answer.
            enough = int(touched / share) + count.inserted + 1
            before = size(count.table, enough) + count.deleted - count.inserted
            if before >= _SMALL_TABLE and touched > share * before:
                found = True
                detail = f"limits.sql_write_share is {share:g}{everything}"
                yield Fact(_effect_of(count, span, before), Rule.LARGE_WRITE, detail, advice=_SMALLER)
    if not found and sum(count.total for count in counts) > limits.sql_write_rows:
        detail = f"limits.sql_write_rows is {limits.sql_write_rows:,}{everything}"
        largest = max(counts, key=lambda count: count.total)
        yield Fact(_effect_of(largest, span), Rule.LARGE_WRITE, detail, advice=_SMALLER)


def _unforeseen(
    counts: Sequence[TableCount], plan: Plan, is_undoable: bool, span: tuple[int, int]
) -> Iterator[Fact]:
    """What cascades and triggers did, where the text gave the gate no chance to judge it."""
    destroys: dict[str, bool] = {}
    for effect in plan.classification.effects:
        if effect.target and effect.kind is not EffectKind.READ:
            name = effect.target.rpartition(".")[2].lower()
            destroys[name] = destroys.get(name, False) or effect.reversibility is Reversibility.IRREVERSIBLE
    for count in counts:
        told = destroys.get(count.table.rpartition(".")[2].strip('"').lower())
        if count.total and (told is None or (count.total > count.inserted and not told)):
            covered = Rule.UNDOABLE_CHANGE if count.total > count.inserted else Rule.REVERSIBLE_CHANGE
            yield Fact(_effect_of(count, span), covered if is_undoable else Rule.UNCOVERED_CHANGE)


def found_in_transaction(
    plan: Plan,
    is_undoable: bool,
    counts: Sequence[TableCount],
    size: Callable[[str, int], int],
    gap: str,
    limits: Limits,
) -> list[Fact]:
    writes = (finding.fact for finding in plan.findings if finding.fact.rule is not Rule.LOCAL_READ)
    span = next(writes, plan.findings[0].fact).effect.span
    facts = [*_large(counts, size, limits, span), *_unforeseen(counts, plan, is_undoable, span)]
    if gap:
        effect = Effect(EffectKind.OVERWRITE, None, span, "make a change")
        facts.append(Fact(effect, Rule.UNCOVERED_CHANGE, f"{gap}; {describe_counts(counts)}"))
    return facts
