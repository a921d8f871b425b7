name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      # The tests run single-user mode from a temporary path, which the shipped
      # AppArmor profile does not cover.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo env "PATH=$PATH" CI=true bash .ci/run
