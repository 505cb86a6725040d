# The database servers' programs, for the tests to start in scratch folders. No system service is made.

need_pgbouncer() {
    local unit=/etc/systemd/system/pgbouncer.service
    ! has pgbouncer || return 0
    has apt-get || fail "install pgbouncer, with the program on PATH, then try again."
    need_root "install pgbouncer, with its service masked" "To do it yourself: sudo apt-get install pgbouncer"
    $sudo mkdir -p "${unit%/*}"
    $sudo ln -sf /dev/null $unit
    install_packages pgbouncer
}

need_databases() {
    # The -core packages hold no service.
    need_programs mariadb-install-db:mariadb-server-core my_print_defaults:mariadb-client-core
    need_pgbouncer
    # Under root the servers run as `nobody`, who cannot enter root's home.
    ((EUID)) || local XDG_CACHE_HOME=/var/cache
    conda_folder postgres 'postgresql=18' pgvector >/dev/null
    conda_folder mysql 'mysql-server>=9' >/dev/null
    if has initdb || compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null; then
        return 0
    fi
    has apt-get || fail "install PostgreSQL 15 or newer, with initdb on PATH, then try again."
    need_root "install PostgreSQL's programs, with no cluster" "To do it yourself: sudo apt-get install postgresql"
    local setting=/etc/postgresql-common/createcluster.d/executor-tests.conf status=0
    $sudo mkdir -p "${setting%/*}"
    echo 'create_main_cluster = false' | $sudo tee "$setting" >/dev/null
    (install_packages postgresql) || status=$?
    $sudo rm -f "$setting"
    ((status == 0)) || exit "$status"
}
