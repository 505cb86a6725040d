# What the tests of git need: its extensions and hook managers, and a git that is new enough for reftable.

need_git() {
    need_programs git-lfs:git-lfs pre-commit:pre-commit ssh-keygen:openssh-client
    conda_folder git 'git>=2.45' lefthook >/dev/null
}
