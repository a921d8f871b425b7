# Two jobs for GitHub Actions; see docs/ci.md. In your workflow, replace each
# `uses: ./` with this repository and a commit: OWNER/abadge-sandbox@SHA.
name: With secrets

on: workflow_dispatch

permissions:
  contents: read

jobs:
  # The script gets a stand-in for the token, and one URL to use it at.
  step:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./
      - run: abadge-sandbox run --policy examples/ci/step.toml --audit audit.jsonl --item api-token -- ./scripts/release
        env:
          API_TOKEN: ${{ secrets.API_TOKEN }}

  # The agent has a shell, so it gets an account that has no sudo and none of
  # the runner's variables.
  agent:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: ./
        with:
          agent-user: agent-2501
          grants: examples/ci/agent.toml
      - run: printenv API_TOKEN | sudo abadge-sandbox item add api-token
        env:
          API_TOKEN: ${{ secrets.API_TOKEN }}
      - run: |
          git archive HEAD | sudo -u agent-2501 tar -x -C /srv/agent-2501
          chmod o= "$HOME"
          sudo systemd-run --wait --pipe --uid agent-2501 --working-directory /srv/agent-2501 \
            -p ProtectProc=invisible -p NoNewPrivileges=yes /srv/agent-2501/scripts/agent
      - if: always()
        run: sudo abadge-sandbox audit
