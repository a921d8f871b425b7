package integration

import (
	"fmt"
	"strings"
	"testing"

	"abadge-sandbox/internal/broker/brokertest"
	"abadge-sandbox/internal/wire"
)

const webHosts = "[network]\nhosts = { \"web.test\" = \"127.0.0.1\" }\n"

func TestBrokerSSH(t *testing.T) {
	eachMode(t, func(t *testing.T, h *host) {
		server := brokertest.StartSSHD(t)
		port := brokertest.Port(server.Addr)
		known := h.publicFile("known_hosts", server.KnownHosts(t, "web.test", port))
		h.addFields("ssh_key", map[string]string{"private_key": server.Key})
		h.setPolicy(webHosts)
		h.addPreset("ssh", "user=agent-2501", "host=web.test:"+port, "known_hosts="+known)
		h.start()
		c := h.connect()

		r := c.exits(7, args{"itemId": "token", "command": "ssh", "args": []string{"web.test", "id -un; cat; exit 7"}, "stdin": "typed"})
		if got := c.output(r, "stdout") + c.output(r, "stderr"); got != "agent-2501\ntyped" {
			t.Errorf("got %q", got)
		}
		h.wantNowhere(c, `set -e; head -c 2000000 /dev/urandom >blob; scp blob web.test:; scp web.test:blob back; cmp blob back
			ssh web.test git init -q --bare -b main repo.git
			git init -q -b main a; cp blob a; git -C a add blob; git -C a -c user.name=a -c user.email=a@example.com commit -qm first
			git -C a push -q web.test:repo.git main; git clone -q agent-2501@web.test:repo.git b; cmp blob b/blob`,
			"OPENSSH PRIVATE KEY", func() []string { return strings.Split(server.Key, "\n")[2:5] })
		h.wantTraffic("ssh", "allowed agent-2501: exec id -un; cat; exit 7", "allowed agent-2501: subsystem sftp")

		c.failsWith(255, "does not list this user", "ssh deploy@web.test true")
		c.failsWith(255, "forwarding is never allowed", "ssh -W "+server.Addr+" web.test")
		earlier := c.prints("PRIVATE KEY", "cat ~/.ssh/standin-*")
		c.failsWith(255, "not this run's stand-in", "printf %s '"+earlier+"' | tee ~/.ssh/standin-* >/dev/null; ssh web.test true")

		attempts := server.Attempts(t)
		h.publicFile("known_hosts", brokertest.StartSSHD(t).KnownHosts(t, "web.test", port))
		c.failsWith(255, "wrong host key", "ssh -o StrictHostKeyChecking=no web.test true")
		if server.Attempts(t) != attempts {
			t.Error("a host with the wrong key was offered the credential")
		}
		h.publicFile("known_hosts", server.KnownHosts(t, "web.test", port))

		h.wantRevoked(c, `ssh web.test 'echo $$ >pid; exec sleep 300'`, func() bool { return server.Running("pid") })
	})
}

func TestBrokerSSHCommands(t *testing.T) {
	t.Parallel()
	h, server := anyHost(t), brokertest.StartSSHD(t)
	impostor := brokertest.StartSSHD(t, "PubkeyAuthentication no")
	port, impostorPort := brokertest.Port(server.Addr), brokertest.Port(impostor.Addr)
	known := h.publicFile("known_hosts", server.KnownHosts(t, "web.test", port)+server.KnownHosts(t, "web.test", impostorPort))
	h.addFields("login", map[string]string{"username": "agent-2501", "password": server.Password})
	policy := webHosts + grant("it", "brokered", "token", "output = true", fmt.Sprintf("ssh.known_hosts = %q", known),
		fmt.Sprintf(`ssh.hosts = ["agent-2501@web.test:%s", "agent-2501@web.test:%s"]`, port, impostorPort),
		`ssh.commands = [["echo", "{text}"]]`, `params.text = ".*"`)
	h.setPolicy(policy)
	h.start()
	c := h.connect()

	c.prints("$(id);id\n", `ssh web.test 'echo $(id);id'`)
	c.failsWith(126, "not among the grant's ssh commands", "ssh web.test 'echo a && id'")
	c.failsWith(126, "no shell", "echo id | ssh -T web.test")
	c.failsWith(255, "no shell, terminal or subsystem", "scp web.test:/etc/passwd .")
	c.failsWith(255, "wrong host key", "ssh -p "+impostorPort+" web.test echo a")
	if impostor.Attempts(t) != 0 {
		t.Error("the impostor was sent the password")
	}
	h.wantNowhere(c, "ssh -vvv web.test echo a", "OPENSSH PRIVATE KEY", func() []string { return []string{server.Password} })
	h.wantTraffic("ssh", "denied agent-2501: exec echo a && id", "denied agent-2501: shell")
	if listed := h.admin("audit").ok(); !strings.Contains(listed, "host=web.test:"+port+` action="agent-2501: exec echo '$(id);id'"`) {
		t.Errorf("the listing lacks the remote command:\n%s", listed)
	}

	h.setPolicy(strings.Replace(policy, known, known+".gone", 1))
	c.refused(wire.SourceUnavailable, "use_secret", shell("true"))
}
