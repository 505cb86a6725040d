"""Bash's grammar, by recursive descent. It raises ShellSyntaxError only where bash would refuse the text."""

from __future__ import annotations

import re

from executor.classify.shell.scanner import Scanner
from executor.classify.shell.syntax import (
    AndOrList,
    Assignment,
    Branching,
    Condition,
    For,
    Function,
    Group,
    LimitReached,
    LiteralText,
    Loop,
    Node,
    PipelineCommand,
    Redirect,
    Redirected,
    ShellSyntaxError,
    SimpleCommand,
    Word,
)

_BLANKS = re.compile(r"(?>(?:[ \t]++|\\\n)*)(?:#[^\n]*+)?").match
_KEYWORD = re.compile(
    r"(?:if|then|elif|else|fi|for|select|while|until|do|done|case|esac|in|function|time|coproc|\[\[|\]\]|[{}!])"
    r"(?=(?>(?:\\\n)*)(?:[ \t\n|&;()]|[<>](?!\()|\Z))"
).match
_REDIRECT = re.compile(r"([0-9]++|\{\w++\})?(<<<|<<-?|<[&>]|>[>&|]|[<>](?!\())|&>>?").match
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*+)(\[|\+?=)", re.A).match
_CLOSERS = frozenset({"then", "elif", "else", "fi", "do", "done", "esac", "}"})
_COMPOUNDS = frozenset({"if", "for", "select", "while", "until", "case", "[[", "{"})
_DECLARATIONS = frozenset({"declare", "typeset", "local", "export", "readonly", "alias", "eval", "let"})
_REDIRECT_STARTS = frozenset("<>&0123456789{")


class Parser(Scanner):
    def __init__(self, text: str, depth: int = 0) -> None:
        super().__init__(text, depth)
        self._documents: list[Redirect] = []
        self._in_substitution = False

    def program(self) -> tuple[list[Node], ShellSyntaxError | LimitReached | None]:
        """The commands before the first fault, and that fault. Bash runs each line before it reads on."""
        nodes: list[Node] = []
        try:
            self._list(nodes)
            if self.pos < len(self.text):
                raise self._unexpected()
        except (ShellSyntaxError, LimitReached) as fault:
            return nodes, fault
        return nodes, None

    def substitution_body(self) -> list[Node]:
        outer = self._documents, self._in_substitution
        self._documents, self._in_substitution = [], True
        self.descend()
        body = self._list([])
        self.depth -= 1
        self._expect(")")
        outer[0].extend(self._documents)
        self._documents, self._in_substitution = outer
        return body

    def _peek(self) -> str:
        """Skip blanks and a comment, and return the next character, or "" at the end."""
        text, pos = self.text, self.pos
        char = text[pos : pos + 1]
        if char == " ":
            self.pos = pos = pos + 1
            char = text[pos : pos + 1]
        if char and char in " \t\\#" and (blanks := _BLANKS(text, pos)):
            self.pos = pos = blanks.end()
            return text[pos : pos + 1]
        return char

    def _peek_past_lines(self) -> str:
        while (char := self._peek()) == "\n":
            self.pos += 1
            if self._documents:
                self._read_documents()
        return char

    def _keyword(self) -> str:
        match = _KEYWORD(self.text, self.pos)
        return match[0] if match else ""

    def _take(self, token: str) -> bool:
        found = self.text.startswith(token, self.pos) if token[0] in "();" else self._keyword() == token
        if found:
            self.pos += len(token)
        return found

    def _expect(self, token: str) -> None:
        self._peek()
        if not self._take(token):
            raise self._unexpected(token)

    def _unexpected(self, wanted: str = "") -> ShellSyntaxError:
        token = self._match(r"[|&;<>]{1,3}|[()\n]|[^ \t\n|&;()<>]{0,30}", self.pos)[0]
        found = {"": "end of text", "\n": "end of line"}.get(token, f"`{token}`")
        return ShellSyntaxError(
            f"unexpected {found}" + (f", expected `{wanted}`" if wanted else ""), self.pos
        )

    def _required_word(self) -> Word:
        self._peek()
        word = self.word()
        if word is None:
            raise self._unexpected()
        return word

    def _list(self, nodes: list[Node]) -> list[Node]:
        text = self.text
        while True:
            char = self._peek_past_lines()
            if not char or char in ");":
                return nodes
            keyword = self._keyword()
            if keyword in _CLOSERS:
                return nodes
            node = self._pipeline(keyword)
            char = self._peek()
            if char and char in "&|":
                node = self._chain(node)
                char = self._peek()
            if char == "&":
                node = Group([node], subshell=True)
            nodes.append(node)
            if char == "&" or (char == ";" and not text.startswith((";;", ";&"), self.pos)):
                self.pos += 1
            elif char != "\n":
                return nodes

    def _body(self, closer: str = "") -> list[Node]:
        nodes = self._list([])
        if not nodes:
            raise self._unexpected()
        if closer:
            self._expect(closer)
        return nodes

    def _chain(self, first: Node) -> Node:
        links = []
        while self.text.startswith(("&&", "||"), self.pos):
            on_success = self.text[self.pos] == "&"
            self.pos += 2
            self._peek_past_lines()
            links.append((on_success, self._pipeline(self._keyword())))
            self._peek()
        return AndOrList(first, links) if links else first

    def _pipeline(self, keyword: str) -> Node:
        text = self.text
        prefixed = keyword in ("!", "time")
        while keyword in ("!", "time"):
            self.pos += len(keyword)
            if keyword == "time":
                self.pos = self._match(r"(?:[ \t]+-p(?!\S))?(?:[ \t]+--(?!\S))?", self.pos).end()
            if self._peek() in "\n;)":
                return Group([], subshell=False)
            keyword = self._keyword()
        stages = []
        while True:
            compound = keyword or text.startswith("(", self.pos)
            stages.append(self._command(keyword) if compound else self._simple())
            if self._peek() != "|" or text.startswith("||", self.pos):
                break
            self.pos += 2 if text.startswith("|&", self.pos) else 1
            self._peek_past_lines()
            keyword = self._keyword()
        node = stages[0] if len(stages) == 1 else PipelineCommand(stages)
        # As a branch, it promises nothing about its status, which `!` turns round.
        return Branching([], [[node]]) if prefixed else node

    def _command(self, keyword: str) -> Node:
        if keyword == "time":  # after a pipe it is the program
            return self._simple()
        start = self.pos
        self.count_piece()
        self.descend()
        self.pos += len(keyword) or 1
        node: Node
        if not keyword:
            node = self.arithmetic(start) or Group(self._body(")"), subshell=True)
        elif keyword == "{":
            node = Group(self._body("}"), subshell=False)
        elif keyword == "if":
            node = self._if()
        elif keyword in ("while", "until"):
            node = Loop([Branching([], [self._body("do")]), *self._body("done")])
        elif keyword in ("for", "select"):
            node = self._for(keyword)
        elif keyword == "case":
            node = self._case()
        elif keyword == "[[":
            node = self._condition()
        elif keyword == "function":
            node = self._function(self._required_word())
        elif keyword == "coproc":
            node = self._coprocess()
        else:
            self.pos = start
            raise self._unexpected()
        self.depth -= 1
        redirects = []
        while self._peek() in _REDIRECT_STARTS and (redirect := self._redirect()):
            redirects.append(redirect)
        return Redirected(node, redirects) if redirects else node

    def _at_compound(self) -> bool:
        return self._peek() == "(" or self._keyword() in _COMPOUNDS

    def _if(self) -> Node:
        bodies = [self._body("then"), self._body()]
        while self._take("elif"):
            bodies += [self._body("then"), self._body()]
        if self._take("else"):
            bodies.append(self._body())
        self._expect("fi")
        return Branching([], bodies)

    def _for(self, keyword: str) -> Node:
        if self._peek() == "(" and keyword == "for":
            self.pos += 1
            header = self.arithmetic(self.pos - 1)
            if header is None:
                raise LimitReached("a for loop whose header could not be read")
            self._peek()
            self._take(";")
            # The header runs once for certain, and again on each turn.
            return Group([header, Loop([*self._loop_body(), header])], subshell=False)
        name = self._required_word()
        words: list[Word] | None = None
        self._peek_past_lines()
        if self._take("in"):
            words = []
            while self._peek() not in "\n;":
                words.append(self._required_word())
            if keyword == "select":  # a reply that is not on the menu leaves the variable empty
                words.append(Word("", None, name.span))
        self._take(";")
        return For(name, words, self._loop_body())

    def _loop_body(self) -> list[Node]:
        self._peek_past_lines()
        if self._take("{"):
            return self._body("}")
        self._expect("do")
        return self._body("done")

    def _case(self) -> Node:
        words = [self._required_word()]
        bodies: list[list[Node]] = []
        self._peek_past_lines()
        self._expect("in")
        while True:
            self._peek_past_lines()
            if self._take("esac"):
                return Branching(words, bodies)
            self._take("(")
            words.append(self._required_word())
            while self._peek() == "|":
                self.pos += 1
                words.append(self._required_word())
            self._expect(")")
            bodies.append(self._list([]))
            if not (self._take(";;&") or self._take(";;") or self._take(";&")):
                self._expect("esac")
                return Branching(words, bodies)

    def _condition(self) -> Node:
        words: list[Word] = []
        while True:
            char = self._peek_past_lines()
            if self._take("]]"):
                return Condition(words)
            word = self.word(regex=bool(words) and words[-1].text == "=~")
            if word:
                words.append(word)
            elif self.text.startswith(("&&", "||"), self.pos):
                self.pos += 2
            elif char and char in "()<>":
                self.pos += 1
            else:
                raise self._unexpected("]]")

    def _function(self, name: Word) -> Node:
        self._peek()
        self.pos = self._match(r"(?:\([ \t]*\))?", self.pos).end()
        self._peek_past_lines()
        if not self._at_compound():
            raise self._unexpected()
        return Function(name, self._command(self._keyword()))

    def _coprocess(self) -> Node:
        if not self._at_compound():
            start = self.pos
            self.pos = self._match(r"(?:\w+(?=[ \t(]))?", start).end()
            if not self._at_compound():
                self.pos = start
                return Group([self._simple()], subshell=True)
        return Group([self._command(self._keyword())], subshell=True)

    def _simple(self) -> Node:
        node = SimpleCommand()
        words, start = node.words, self.pos
        declares = False
        while True:
            char = self._peek()
            if char in _REDIRECT_STARTS and (redirect := self._redirect()):
                node.redirects.append(redirect)
            elif char in "\n|;&)":
                break
            elif (declares or not words) and (assignment := self._assignment(leading=not words)):
                if words and words[0].text in ("alias", "eval", "let"):
                    words.append(self._as_word(assignment))
                else:
                    (node.declared if words else node.assignments).append(assignment)
            elif word := self.word():
                if not words:
                    declares = word.text in _DECLARATIONS
                words.append(word)
            elif len(words) == 1 and words[0].span[0] == start and self._match(r"(\([ \t]*\))?", self.pos)[1]:
                return self._function(words[0])
            else:
                raise self._unexpected()
        if not (words or node.assignments or node.redirects):
            raise self._unexpected()
        return node

    def _as_word(self, assignment: Assignment) -> Word:
        """`eval a=(1 2)` is valid only because bash reads it as an assignment. The builtin gets one word."""
        start, end = assignment.span
        value = assignment.value
        if isinstance(value, Word) and assignment.subscript is None:
            head = LiteralText(self.text[start : value.span[0]], True)
            return Word("", [head, *(value.parts or [LiteralText(value.text, True)])], (start, end))
        parts = [
            LiteralText(f"{assignment.name}[", True),
            *(assignment.subscript or [LiteralText("0", True)]),
        ]
        parts.append(LiteralText("]=", True))
        for word in value if isinstance(value, list) else [value]:
            parts += word.parts or [LiteralText(word.text, True)]
        return Word("", parts, (start, end))

    def _assignment(self, leading: bool) -> Assignment | None:
        text, start = self.text, self.pos
        match = _ASSIGNMENT(text, start)
        if not match:
            return None
        subscript, operator = None, match[2]
        if operator == "[" and not leading and not self._match(r"([^\s;|&\]]*+\]\+?=)?", match.end())[1]:
            return None
        self.pos = match.end()
        if operator == "[":
            subscript = self.enclosed("]", True)
            operator = self._match(r"(?:\+?=)?", self.pos)[0]
            if not operator:
                if leading and re.search(
                    r"[\s|&;()<>]", text[start : self.pos]
                ):  # bash keeps it all as one word
                    raise LimitReached("a command whose name holds a subscript")
                self.rewind(start)
                return None
            self.pos += len(operator)
        value: Word | list[Word]
        if self._take("("):
            value = []
            while self._peek_past_lines() != ")":
                value.append(self._required_word())
            self.pos += 1
            if rest := self.word():
                value.append(rest)
        else:
            value = self.word() or Word("", None, (self.pos, self.pos))
        return Assignment(match[1], subscript, operator == "+=", value, (start, self.pos))

    def _redirect(self) -> Redirect | None:
        match = _REDIRECT(self.text, self.pos)
        if not match:
            return None
        self.pos = match.end()
        operator = match[2] or match[0]
        if operator in ("<&", ">&") and self._peek() == "-":  # a token by itself: `>&-rm x` runs rm
            self.pos += 1
            target = Word("-", None, (self.pos - 1, self.pos))
        else:
            target = self._required_word()
        redirect = Redirect(match[1] or "", operator, target, (match.start(), self.pos))
        if operator in ("<<", "<<-"):
            self._open_document(redirect)
        return redirect

    def _open_document(self, redirect: Redirect) -> None:
        word = redirect.target
        source = self.text[word.span[0] : word.span[1]].replace("\\\n", "")
        redirect.expands = not ("'" in source or '"' in source or "\\" in source)
        if word.parts is None:
            delimiter = word.text
        elif all(isinstance(part, LiteralText) for part in word.parts):
            delimiter = "".join(part.text for part in word.parts if isinstance(part, LiteralText))
        elif re.fullmatch(r'[\w${}"]+', source):
            delimiter = source.replace('"', "")
        else:
            raise LimitReached("a here-document whose delimiter holds an expansion")
        # Until its body is read, the document is empty, and `text` carries the delimiter.
        redirect.target = Word(delimiter, [], word.span)
        self._documents.append(redirect)

    def _read_documents(self) -> None:
        for redirect in self._documents:
            start = self.pos
            body = self.text[start : self._document_end(redirect)]
            span = (start, start + len(body))
            if redirect.operator == "<<-":
                body = re.sub(r"(?m)^\t+", "", body)
            redirect.target = Word(body, None, span)
        self._documents.clear()

    def _document_end(self, redirect: Redirect) -> int:
        """Where the body ends. The position moves past the delimiter."""
        text, delimiter, start = self.text, redirect.target.text, self.pos
        strip = "\t" if redirect.operator == "<<-" else ""
        while start < len(text):
            end = text.find("\n", start)
            end = len(text) if end < 0 else end
            line = text[start:end]
            if redirect.expands and line.endswith("\\"):
                joined = self._match(r"(?s)(?>(?:[^\\\n]++|\\.?)*)", start)
                line, end = joined[0].replace("\\\n", ""), joined.end()
            if line == delimiter or (line := line.lstrip(strip)) == delimiter:
                self.pos = min(end + 1, len(text))
                return start
            if self._in_substitution and line.startswith(delimiter) and ")" in line[len(delimiter) :]:
                # Bash ends the document at `EOF)`. What it makes of other such lines depends on its version.
                if len(self._documents) > 1 or line[len(delimiter)] != ")" or not text.endswith(line, 0, end):
                    raise LimitReached("a here-document whose end is ambiguous")
                self.pos = end - len(line) + len(delimiter)
                return start
            start = end + 1
        self.pos = len(text)
        return len(text)
