# One real toolchain of each kind, for tests/tools/test_real_toolchains.py.

need_toolchains() {
    need_programs mvn:maven javac:default-jdk-headless
    has cargo || install_packages cargo
    conda_folder toolchains go-nocgo pnpm >/dev/null
}
