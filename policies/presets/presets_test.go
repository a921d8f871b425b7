package presets

import (
	"bytes"
	"cmp"
	"net/url"
	"regexp"
	"strings"
	"testing"

	"abadge-sandbox/internal/egress/rule"
	"abadge-sandbox/internal/policy"
)

// samples has a value for each required parameter of any preset.
var samples = map[string]string{
	"repo": "acme/app", "project": "acme/team/app", "url": "https://api.test/v1", "package": "@acme/lib",
	"registry": "https://npm.test", "index": "https://py.test:8443/simple/", "server": "https://192.0.2.1:6443",
	"host": "db.test:5432", "user": "ops", "database": "app", "region": "eu-west-1", "role_arn": "arn:aws:iam::123456789012:role/report",
}

func compile(t *testing.T, p Preset, subject Subject) *policy.Policy {
	t.Helper()
	values := map[string]string{}
	for name, param := range p.Params {
		if param.Default == nil {
			values[name] = samples[name]
		}
	}
	text, err := p.Fill("g", subject, values)
	if err != nil {
		t.Fatal(p.Name, err)
	}
	if gap := regexp.MustCompile(`<[a-z_:]+>`).Find(bytes.ReplaceAll(text, []byte(" <repo>\""), nil)); gap != nil {
		t.Errorf("%s leaves %s unfilled", p.Name, gap)
	}
	compiled, err := policy.Parse([]policy.File{{Path: "main", Data: []byte("[agent.a]\nuser = '7'\nworkspace = '/srv/w'")}, {Path: p.Name, Data: text}}, nil)
	if err != nil {
		t.Fatal(err)
	}
	return compiled
}

func all(t *testing.T) map[string]Preset {
	list, err := All()
	if err != nil {
		t.Fatal(err)
	}
	byName := map[string]Preset{}
	for _, p := range list {
		byName[p.Name] = p
	}
	return byName
}

func TestEveryPresetIsBrokeredAndValid(t *testing.T) {
	const label = `it's a "label" \ <repo>`
	for name, p := range all(t) {
		compiled := compile(t, p, Subject{Agent: "a", Item: label, Expires: "2040-01-01"})
		g := compiled.Grants["g"]
		if g.Level != policy.Brokered || g.Target.Label != label || g.Expires.IsZero() || g.Description == "" || p.Summary == "" {
			t.Errorf("%s: %+v", name, g)
		}
		if len(g.Rules.HTTP) > 0 && len(g.Rules.Deny) == 0 {
			t.Errorf("%s denies nothing", name)
		}
		want := map[string][]string{"github-pr": {"GraphQL"}, "ssh": {"with no commands"}}[name]
		if warned := compiled.Warnings.Error(); len(compiled.Warnings) != len(want) || !strings.Contains(warned, strings.Join(want, "")) {
			t.Errorf("%s warns: %s", name, warned)
		}
	}
}

func TestAParameterCannotLeaveItsString(t *testing.T) {
	for _, p := range all(t) {
		for name, param := range p.Params {
			good := cmp.Or(samples[name], *cmp.Or(param.Default, new("")))
			for _, bad := range []string{`"`, `'`, `\`, "\nx", "\rx", "{", "/../x", "\x00"} {
				if _, err := param.check(name, good+bad, true); err == nil {
					t.Errorf("%s: %s takes %q", p.Name, name, good+bad)
				}
			}
		}
	}
}

func TestLeastPrivilege(t *testing.T) {
	const gh, lab, kube = "https://api.github.com", "https://gitlab.com/api/v4", "https://192.0.2.1:6443"
	presets := all(t)
	for name, cases := range map[string][]string{
		"github-read": {
			"+GET " + gh + "/repos/a/b/issues", "+POST https://github.com/a/b.git/git-upload-pack",
			"-POST https://github.com/a/b.git/git-receive-pack", "-POST " + gh + "/graphql", "!GET " + gh + "/repos/a/b/hooks",
		},
		"github-push": {
			"+POST " + gh + "/repos/acme/app/pulls", "-GET " + gh + "/repos/acme/other", "-PUT " + gh + "/repos/acme/app/pulls/1/merge",
			"-POST " + gh + "/graphql", "!POST " + gh + "/repos/acme/app/actions/runners/registration-token",
			"!POST " + gh + "/app/installations/1/access_tokens", "!POST " + gh + "/repos/acme/app/keys",
		},
		"github-pr": {"+POST " + gh + "/graphql", "-DELETE " + gh + "/repos/acme/app"},
		"gitlab": {
			"+POST " + lab + "/projects/acme%2Fteam%2Fapp/merge_requests", "-GET " + lab + "/projects/acme%2Fteam%2Fapp",
			"!POST " + lab + "/personal_access_tokens/self/rotate", "!POST " + lab + "/projects/acme%2Fteam%2Fapp/access_tokens.json",
			"!POST " + lab + "/user/personal_access_tokens", "!GET https://gitlab.com/jwt/auth",
			"!GET " + lab + "/projects/acme%2Fteam%2Fapp/pipelines/1/variables",
		},
		"npm-publish": {
			"+PUT https://npm.test/@acme%2flib", "-PUT https://npm.test/@acme%2fother", "-DELETE https://npm.test/@acme%2flib/-rev/1",
			"!POST https://npm.test/-/npm/v1/tokens",
		},
		"python-index": {"+GET https://py.test:8443/simple/lib/", "-POST https://py.test:8443/legacy/", "!POST https://py.test:8443/_/oidc/mint-token"},
		"kubernetes-read": {
			"+GET " + kube + "/apis/apps/v1/namespaces/default/deployments", "+GET " + kube + "/api/v1/namespaces/default/pods/p/log",
			"-GET " + kube + "/api/v1/secrets", "-GET " + kube + "/api/v1/watch/namespaces/default/secrets",
			"-GET " + kube + "/api/v1/namespaces/other/pods", "-DELETE " + kube + "/api/v1/namespaces/default/pods/p",
			"!GET " + kube + "/api/v1/namespaces/default/secrets", "!GET " + kube + "/api/v1/namespaces/default/pods/p/exec",
			"!POST " + kube + "/api/v1/namespaces/default/serviceaccounts/s/token", "!GET " + kube + "/api/v1/namespaces/default/services/s/proxy/x",
		},
		"bearer": {"+GET https://api.test/v1/things", "-POST https://api.test/v1/things", "-GET https://api.test/v2", "!GET https://api.test/v1/user/api_keys"},
	} {
		set := rule.Set{Grants: []rule.Grant{{Keys: compile(t, presets[name], Subject{Agent: "a", Item: "i"}).Grants["g"].Rules}}}
		// + is allowed, - matches no rule, and ! is denied outright.
		for _, line := range cases {
			method, target, _ := strings.Cut(line[1:], " ")
			u, _ := url.Parse(target)
			dest, _ := rule.ParseDest(u.Hostname() + ":" + cmp.Or(u.Port(), "443"))
			path, _ := rule.ParsePath(u.EscapedPath())
			refused := set.Decide(rule.Request{Method: method, TLS: true, Dest: dest, Path: path}).Refused
			if (line[0] == '+') != (refused == "") || (line[0] == '!') != strings.Contains(refused, "denies") {
				t.Errorf("%s: %s: %s", name, line, refused)
			}
		}
	}
}

func TestOnlyARepositoryLosesItsSuffix(t *testing.T) {
	for name, want := range map[string]string{"repo": "app", "database": "app.git"} {
		if got, err := (Param{Pattern: ".+"}).check(name, "app.git", true); err != nil || got != want {
			t.Errorf("%s: %q, %v", name, got, err)
		}
	}
}
