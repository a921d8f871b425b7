name: Set up abadge-sandbox
description: Builds and installs abadge-sandbox on an Ubuntu runner, and optionally starts its daemon for an agent.

inputs:
  agent-user:
    description: >-
      An account to make for the agent, such as agent-2501. With it the daemon
      starts as root. Without it, use `abadge-sandbox run --policy`.
    default: ""
  grants:
    description: A policy file to install in policy.d. Needs agent-user.
    default: ""

runs:
  using: composite
  steps:
    - uses: actions/setup-go@v5
      with:
        go-version-file: ${{ github.action_path }}/go.mod
        cache: false

    - name: Build and install
      shell: bash
      working-directory: ${{ github.action_path }}
      run: |
        sudo apt-get update -q
        sudo apt-get install -qy --no-install-recommends libseccomp-dev
        # The runner image lets every account write there, and root will run this binary.
        sudo chmod go-w /usr/local/bin
        make build
        sudo env "PATH=$PATH" make install

    - name: Allow single-user mode its user namespaces
      shell: bash
      run: |
        if [ -e /etc/apparmor.d/abi/4.0 ]; then
          sudo apparmor_parser --replace /usr/local/share/abadge-sandbox/apparmor
        fi

    - name: Start the daemon
      if: inputs.agent-user != ''
      shell: bash
      env:
        AGENT_USER: ${{ inputs.agent-user }}
        GRANTS: ${{ inputs.grants }}
      run: |
        sudo abadge-sandbox host setup --agent-user "$AGENT_USER"
        if [ -n "$GRANTS" ]; then
          sudo install -m 644 "$GRANTS" /etc/abadge-sandbox/policy.d/job.toml
        fi
        sudo abadge-sandbox doctor
