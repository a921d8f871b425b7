# Two jobs for GitLab CI, on a runner whose containers are privileged; see
# docs/ci.md. Set the variables ABADGE_SANDBOX_URL and ABADGE_SANDBOX_TAG to
# this repository and a release, and API_TOKEN to the secret.
default:
  image: golang:1.26-bookworm
  before_script:
    - git clone --depth 1 --branch "$ABADGE_SANDBOX_TAG" "$ABADGE_SANDBOX_URL" /tmp/abadge-sandbox
    - make -C /tmp/abadge-sandbox install

# The script gets a stand-in for the token, and one URL to use it at.
step:
  script:
    - abadge-sandbox run --policy examples/ci/step.toml --audit audit.jsonl --item api-token -- ./scripts/release
  artifacts:
    when: always
    paths: [audit.jsonl]

# The agent has a shell, so it gets an account of its own, with none of the
# job's variables and no way into the checkout, which holds the job's token.
agent:
  script:
    # On the builds volume, since a container's overlay root cannot be idmapped.
    - workspace="$CI_BUILDS_DIR/agent-$CI_JOB_ID"
    - abadge-sandbox host setup --workspace "$workspace"
    - install -m 600 examples/ci/agent.toml /etc/abadge-sandbox/policy.d/job.toml
    - printenv API_TOKEN | abadge-sandbox item add api-token
    - mount -o remount,hidepid=invisible /proc
    - env -i /usr/local/bin/abadge-sandbox daemon >/var/log/abadge-sandbox.log 2>&1 &
    - abadge-sandbox status --wait 60s
    - abadge-sandbox doctor
    - git archive HEAD | runuser -u agent-2501 -- tar -x -C "$workspace"
    - chmod 700 "$CI_PROJECT_DIR" "$CI_PROJECT_DIR.tmp"
    - env -i -C "$workspace" /usr/sbin/runuser -u agent-2501 -- env PATH=/usr/local/bin:/usr/bin:/bin ./scripts/agent
  after_script:
    - abadge-sandbox audit
