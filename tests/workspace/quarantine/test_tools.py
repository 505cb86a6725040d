"""The files of coding agents, version managers and git's global configuration."""

import pytest

HELD = """
    mise.development.toml .mise.ci.local.toml .config/mise.toml .config/mise/config.toml mise/config.test.toml
    .mise/conf.d/a.toml .config/mise/tasks/build mise-tasks/build .mise-tasks/a/b .miserc.toml .prototools
    .prototools.production devbox.json .flox/env/manifest.toml .direnv/flake-profile-1.rc .gemini/.env
    .gemini/policies/a.toml .gemini/sandbox.bashrc .agents/skills/a/SKILL.md .agents/plugins/a/hooks/hooks.json
    .amp/settings.json .amp/plugins/a.ts .github/copilot/settings.json .github/agents/a.agent.md .github/lsp.json
    .github/hooks/a.json .windsurf/hooks.json .clinerules/hooks/PreToolUse .cline/plugins/a.js .roo/tools/a.ts
    .roo/mcp.json .roomodes .kiro/agents/a.json .kiro/settings/mcp.json .opencode/agent/a.md .opencode/package.json
    .continue/mcpServers/a.yaml .amazonq/cli-agents/a.json .cursor/permissions.json .codex/environments/a.toml
""".split()  # noqa: SIM905
ORDINARY = """
    AGENTS.md CLAUDE.md .cursorrules .cursor/rules/a.mdc .clinerules/style.md .kiro/steering/a.md .goosehints
    .github/copilot-instructions.md .github/prompts/a.prompt.md .windsurf/rules/a.md src/mise/main.rs mise.lock
    docs/mise.md promise.toml .config/nextest.toml flake.nix Makefile
""".split()  # noqa: SIM905


def test_what_runs_unasked_is_held_and_instructions_are_not(project):
    assert project.agent(";".join(f"plant {path}" for path in HELD + ORDINARY)) == sorted(HELD)


@pytest.mark.parametrize(
    ("path", "text", "is_held"),
    [
        (".tool-versions", "nodejs 22.1.0 system # ours", False),
        (".nvmrc", "lts/*", False),
        (".python-version", "pypy@3.11", False),
        (".tool-versions", "nodejs path:./tools", True),
        (".tool-versions", "node {{exec(command=1)}}", True),
        (".python-version", "../../project/tools", True),
        (".python-version", "tools/python", True),
    ],
)
def test_a_list_of_versions_may_name_only_versions(project, path, text, is_held):
    assert bool(project.agent(f"put {path} '{text}'")) == is_held


def test_an_agents_ignore_file_may_only_grow(project):
    project.shell("put .cursorignore private")
    assert project.agent("echo dist >>.cursorignore") == []
    for change in ("echo '!private' >>.cursorignore", "put .cursorignore dist", "rm .cursorignore"):
        assert project.agent(change) == [".cursorignore"]


def test_what_a_trusted_envrc_loads_is_watched(project):
    project.shell("put .envrc 'use flake; source_env_if_exists env/dev.sh; . .venv/bin/activate'")
    plants = "plant flake.nix; plant env/dev.sh; plant shell.nix; plant .venv/bin/activate"
    assert project.agent(plants) == ["env/dev.sh", "flake.nix"]


def test_paths_that_the_global_configuration_names_are_watched(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "global"))
    project.shell(
        "git config -f ../global include.path more; git config -f ../more core.hooksPath tools/hooks;"
        'git config -f ../more include.path "$PWD/shared.ini"'
    )
    plants = "plant tools/hooks/pre-commit; git config -f shared.ini core.pager x"
    assert project.agent(plants) == ["shared.ini", "tools/hooks/pre-commit"]


def test_a_global_configuration_that_links_into_the_workspace_is_watched(project, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "global"))
    project.shell("git config -f dotfile user.name Me; ln -s project/dotfile ../global")
    assert project.agent("git config -f dotfile core.pager x") == ["dotfile"]
