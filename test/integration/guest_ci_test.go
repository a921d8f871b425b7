//go:build guest

package integration

import (
	"os"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// These run the shell of the CI recipes as it is written. The tarball stands in
// for the steps that build from source, since the guest has no network.

func recipe[T any](t *testing.T, path string) (v T) {
	data, err := os.ReadFile(payload + "/source/" + path)
	must(t, err)
	must(t, yaml.Unmarshal(data, &v))
	return v
}

// freshRunner clears the host, and makes a user's project at dir. Its two
// scripts fail if they get the token, and say when they have a stand-in.
func (m machine) freshRunner(dir, owner string) {
	m.sh(`systemctl disable --now abadge-sandbox
		rm -rf /etc/abadge-sandbox /var/lib/abadge-sandbox /srv/agent-2501 /etc/credstore.encrypted; userdel --remove agent-2501
		tar -C /usr/local -xf %[1]s/package.tar.gz; systemctl daemon-reload
		mkdir -p %[2]s/scripts %[2]s.tmp; cd %[2]s; cp -r %[1]s/source/examples .
		cat >scripts/release <<-'END'
		#!/bin/sh
		case $API_TOKEN in "" | canary*) exit 1 ;; esac
		echo has a stand-in
		END
		cat >scripts/agent <<-'END'
		#!/bin/sh
		! grep -qs canary- /proc/[0-9]*/environ && ! ls %[2]s && ! ps -eo user= | grep root &&
		exec abadge-sandbox run --item api-token -- ./scripts/release
		END
		chmod +x scripts/*; git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm test; chown -R %[3]s .`,
		payload, dir, owner)
	m.afterwards("rm -r /usr/local/bin/abadge-sandbox /usr/local/lib/systemd/system/abadge-sandbox.service")
}

func (m machine) job(user, script string) {
	m.t.Helper()
	m.env = append(m.env, "API_TOKEN="+canary)
	if out := m.as(user, script).ok(); !strings.Contains(out, "has a stand-in") {
		m.t.Errorf("the job printed %s", out)
	}
}

func testGitHubRecipes(t *testing.T, m machine) {
	type step struct {
		Uses, Run, If string
		With          map[string]string
	}
	action := recipe[struct{ Runs struct{ Steps []step } }](t, "action.yml").Runs.Steps
	workflow := recipe[struct {
		Jobs map[string]struct{ Steps []step }
	}](t, "examples/ci/github.yml")
	m.freshRunner("/home/vagrant/project", "vagrant")
	for _, name := range []string{"step", "agent"} {
		script := "cd project\n"
		for _, s := range workflow.Jobs[name].Steps {
			if script += s.Run + "\n"; s.Uses != "./" {
				continue
			}
			script += "AGENT_USER=" + s.With["agent-user"] + " GRANTS=" + s.With["grants"] + "\n"
			for _, inner := range action {
				if !strings.Contains(inner.Run, "make install") && (inner.If == "" || s.With != nil) {
					script += inner.Run
				}
			}
		}
		m.job("vagrant", script)
	}
}

func testGitLabRecipes(t *testing.T, m machine) {
	jobs := recipe[map[string]struct{ Script []string }](t, "examples/ci/gitlab.yml")
	m.freshRunner("/builds/project", "root")
	m.env = append(m.env, "CI_BUILDS_DIR=/builds", "CI_PROJECT_DIR=/builds/project", "CI_JOB_ID=1")
	for _, name := range []string{"step", "agent"} {
		// As in a privileged container: root, its own /proc and /run, and no systemd.
		m.job("root", "cd /builds/project; unshare --mount --pid --fork --mount-proc bash -eo pipefail -c \"$(cat <<'END'\n"+
			"mount -t tmpfs -o mode=755 run /run\n"+strings.Join(jobs[name].Script, "\n")+"\nEND\n)\"")
	}
}
