package integration

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/broker/brokertest"
	"abadge-sandbox/internal/wire"
)

// addFields stores the item "token", each field from a file as an editor saves it.
func (h *host) addFields(kind string, fields map[string]string) {
	h.t.Helper()
	flags := []string{"--kind", kind}
	for name, value := range fields {
		flags = append(flags, "--field", name+"=@"+h.ownerFile(name+".txt", strings.TrimSuffix(value, "\n")+"\n"))
	}
	h.addItem("token", "", flags...)
}

// addPreset grants "token" to the agent as the grant "it".
func (h *host) addPreset(preset string, params ...string) {
	h.t.Helper()
	command := []string{"grant", "add", preset, "--agent", "builder", "--item", "token", "--name", "it"}
	for _, param := range params {
		command = append(command, "--set", param)
	}
	h.admin(command...).ok()
}

// publicFile copies a file to where the daemon may read it and the agent may not write it.
func (h *host) publicFile(name, text string) string {
	return h.write(h.dir+"/"+name, text, h.ownerUID, 0o644)
}

// failsWith runs script, and checks its status and that the command was told why.
func (c *client) failsWith(code int, why, script string) wire.Run {
	c.t.Helper()
	r := c.exits(code, shell(script))
	if got := c.output(r, "stderr"); !strings.Contains(got, why) {
		c.t.Errorf("%s: want %q in %q", script, why, got)
	}
	if !slices.ContainsFunc(r.Blocked, func(text string) bool { return strings.Contains(text, why) }) {
		c.t.Errorf("%s: want %q in blocked: %q", script, why, r.Blocked)
	}
	return r
}

// wantNowhere runs script, then gathers all that its sandbox can read of itself,
// and looks for values there, in the audit log and in the daemon's log. standIn
// is the control: it must be found.
func (h *host) wantNowhere(c *client, script, standIn string, values func() []string) {
	h.t.Helper()
	r := c.exits(0, shell("("+script+`); test $? = 0 || exit 99
		env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline 2>/dev/null | tr '\0' '\n'
		grep -rIh '' /etc/ssh /etc/ssl/certs /etc/hosts /home /tmp /run /dev/shm . 2>/dev/null; true`))
	inside := c.output(r, "stdout") + c.output(r, "stderr")
	if !strings.Contains(inside, standIn) {
		h.t.Errorf("the search does not even find %s", standIn)
	}
	for _, value := range values() {
		if strings.Contains(inside+h.admin("audit", "--json").ok()+h.log.String(), value) {
			h.t.Errorf("the credential %s got out", value)
		}
	}
}

// wantTraffic checks that the audit log has the row "result action".
func (h *host) wantTraffic(protocol string, rows ...string) {
	h.t.Helper()
	var got []string
	for _, row := range h.audit() {
		if row.Event == "network."+protocol {
			got = append(got, fmt.Sprint(row.Result, " ", row.Meta.Action))
		}
	}
	for _, want := range rows {
		if !slices.Contains(got, want) {
			h.t.Errorf("want the row %q among %q", want, got)
		}
	}
}

// wantRevoked starts script, withdraws the grant "it" once busy holds, and waits
// for the run and for the work at the server to end.
func (h *host) wantRevoked(c *client, script string, busy func() bool) {
	h.t.Helper()
	r := c.run(shell(script).with(args{"background": true}))
	eventually(h.t, "the server is at work", busy)
	h.admin("grant", "rm", "it").ok()
	if r = c.wait(r); r.Status != wire.Revoked || r.Hint == "" {
		h.t.Errorf("got %+v", r)
	}
	eventually(h.t, "the server has stopped", func() bool { return !busy() })
}

func TestBrokerPolicyErrors(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	const (
		ssh = `ssh = { hosts = ["a@h.test"], known_hosts = "/etc/hosts" }`
		db  = `postgres = { host = "db.test", databases = ["app"] }`
		s3  = `aws = { region = "eu-west-1", services = ["s3"] }`
	)
	for policy, want := range map[string]string{
		grant("g", "open", "token", ssh):                                                     ":9: grant.g.ssh: not allowed at the level open",
		grant("g", "brokered", "token", ssh, `client_cert = "c"`):                            "client_cert: needs an http rule, aws or postgres",
		grant("g", "brokered", "token", ssh, db):                                             ":10: grant.g.postgres: not allowed beside ssh",
		grant("g", "brokered", "token", db, `field = "password"`):                            "field: not allowed beside postgres",
		grant("g", "brokered", "token", s3, `http = ["https://a.test/"]`):                    "http: not allowed beside aws",
		grant("g", "brokered", "token", db, `connect = ["db.test:5432"]`):                    "have no effect",
		grant("g", "brokered", "token", s3, `deny = ["DELETE https://*.amazonaws.com/**"]`):  "have no effect",
		grant("g", "brokered", "token", s3, `deny = ["https://b.s3.amazonaws.com/private"]`): "have no effect",
		grant("g", "brokered", "token", `postgres.host = "db"`, `postgres.databases = []`):   ":10: grant.g.postgres.databases: want at least one",
		grant("g", "brokered", "token", `ssh.hosts = ["a@h"]`):                               ":9: grant.g.ssh.known_hosts: want the path",
		grant("g", "brokered", "token", `aws.regions = "x"`):                                 `did you mean "region"?`,
		grant("g", "brokered", "token", `[grant.g.aws]`):                                     "grant.g.aws",
	} {
		h.setPolicy(policy)
		h.admin("policy", "check").fails(1, want)
	}

	known := h.publicFile("known_hosts", "")
	h.setPolicy(grant("g", "brokered", "token", `ssh.hosts = ["a@h.test"]`, fmt.Sprintf("ssh.known_hosts = %q", known),
		`ssh.commands = [["/bin/sh", "{file}"]]`, `params = { file = "a", spare = "b" }`))
	checked := h.admin("policy", "check")
	for _, want := range []string{"has no key for h.test", "sh is a shell", "spare: none of commands uses it"} {
		checked.fails(0, want)
	}
	if strings.Contains(checked.stderr, "params.file") || strings.Contains(checked.stderr, "works nowhere") {
		t.Errorf("a needless warning: %s", checked.stderr)
	}
}

func TestBrokerKnownHostsOutOfReach(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	h.setPolicy(grant("g", "brokered", "token", `ssh.hosts = ["a@h.test"]`, fmt.Sprintf("ssh.known_hosts = %q", h.workFile("known_hosts", ""))))
	h.admin("policy", "check").fails(1, ":10: an agent can change this file")
}

// One run reaches each grant's server, and a variable can hold such an item.
func TestBrokersTogether(t *testing.T) {
	t.Parallel()
	h, ca := anyHost(t), brokertest.NewCA(t)
	one, two, db := brokertest.StartSSHD(t), brokertest.StartSSHD(t), brokertest.StartPostgres(t, ca, "db.test")
	login, err := json.Marshal(map[string]string{"username": "ops", "password": db.Password})
	must(t, err)
	h.env = []string{"KEY=" + one.Key, "LOGIN=" + string(login)}
	h.addItem("password", two.Password, "--kind", "login")
	port1, port2 := brokertest.Port(one.Addr), brokertest.Port(two.Addr)
	known := fmt.Sprintf("ssh.known_hosts = %q", h.publicFile("known_hosts", one.KnownHosts(t, "one.test", port1)+two.KnownHosts(t, "127.0.0.1", port2)))
	c := h.serve("[item.key]\nenv = \"KEY\"\n[item.login]\nenv = \"LOGIN\"",
		"[network]\nhosts = { \"one.test\" = \"127.0.0.1\", \"db.test\" = \"127.0.0.1\" }",
		grant("one", "brokered", "key", "output = true", known, `ssh.hosts = ["agent-2501@one.test:`+port1+`"]`),
		grant("two", "brokered", "password", "output = true", known, `ssh.hosts = ["deploy@127.0.0.1:`+port2+`"]`),
		grant("db", "brokered", "login", "output = true", `env = "DB_PASSWORD"`, fmt.Sprintf("ca_file = %q", h.publicFile("ca.pem", brokertest.Read(t, ca.File))),
			`files."~/url" = "postgres://ops:{standin}@db.test/app"`,
			`postgres = { host = "db.test:`+brokertest.Port(db.Addr)+`", databases = ["app"] }`),
		grant("wrong", "brokered", "token", `postgres = { host = "db.test", databases = ["app"] }`))
	r := c.exits(0, shell(`set -e; ssh one.test 'echo $USER'; ssh 127.0.0.1 'echo $USER'
		test "$DB_PASSWORD" = "$PGPASSWORD" -a -z "$ABADGE_SECRET"; unset PGPASSWORD; psql -Atc 'select current_user' "$(cat ~/url)"`).
		with(args{"itemId": "key", "also": []args{{"itemId": "password"}, {"itemId": "login"}}}))
	if got := c.output(r, "stdout"); got != "agent-2501\ndeploy\nops\n" {
		t.Errorf("got %q", got)
	}
	if refusal := c.refused(wire.FieldNotFound, "use_secret", shell("true")); !strings.Contains(refusal.Message, "username and password") {
		t.Errorf("got %+v", refusal)
	}
	listed, _ := c.try("list_grants", args{})
	if !strings.Contains(listed, `"ssh":{"hosts":["agent-2501@one.test:`) || !strings.Contains(listed, `"databases":["app"]`) || strings.Contains(listed, "known_hosts") {
		t.Errorf("list_grants: %s", listed)
	}
}
