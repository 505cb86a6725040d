# Real package managers, Redis and Vite, for tests/clients. Maven and Cargo come from toolchains.sh.

need_clients() {
    local folder
    folder=$(conda_folder clients go-nocgo gradle conda redis-server aiohttp) || exit
    if [[ ! -e $folder/node/installed ]]; then
        say "installing pnpm, both yarns and Vite in $folder/node"
        # Both yarns want one name for their program, so none gets a link.
        quietly npm install --prefix "$folder/node" --no-bin-links --ignore-scripts --no-package-lock \
            pnpm@10 yarn@1 @yarnpkg/cli-dist@4 vite@7 playwright-core@1
        touch "$folder/node/installed"
    fi
}
