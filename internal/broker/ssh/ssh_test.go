package ssh

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"abadge-sandbox/internal/broker/brokertest"
	"abadge-sandbox/internal/pattern"
	"abadge-sandbox/internal/policy/protocol"
)

const user = brokertest.SSHUser

// A run is a broker in front of a server, with a home directory whose ssh and
// scp use the broker's Setup.
type run struct {
	*brokertest.Keeper
	home, port string
	revoke     func()
}

type grant struct {
	fields     map[string]string // default: the server's user key
	knownHosts string            // NAME is the host's; default: its Ed25519 key
	commands   [][]string
}

func start(t *testing.T, server *brokertest.SSHD, g grant) *run {
	l := brokertest.Listen(t)
	r := &run{home: t.TempDir(), port: brokertest.Port(l.Addr().String())}
	if g.fields == nil {
		g.fields = map[string]string{"private_key": server.Key}
	}
	if g.knownHosts == "" {
		g.knownHosts = server.KnownHosts(t, "localhost", r.port)
	}
	params := pattern.Params{}
	brokertest.Check(t, params.Add("text", ".*"))
	dest := "localhost:" + r.port
	rules, err := protocol.SSHConfig{Hosts: []string{user + "@" + dest}, KnownHosts: "/k", Commands: g.commands}.Compile(params)
	brokertest.Check(t, err)
	r.Keeper = brokertest.NewKeeper(t, server.Addr, nil, g.fields)
	b, err := New(rules, []byte(strings.ReplaceAll(g.knownHosts, "NAME", "[localhost]:"+r.port)), r.Host)
	brokertest.Check(t, err)
	r.revoke = brokertest.Accept(t, l, func(ctx context.Context, conn net.Conn) { b.Serve(ctx, conn, dest) })

	for path, content := range b.Setup().Files {
		brokertest.Write(t, filepath.Join(r.home, strings.TrimPrefix(path, "~")), strings.ReplaceAll(content, "~", r.home))
	}
	for _, program := range []string{"ssh", "scp"} {
		script := fmt.Sprintf("#!/bin/sh\nexec /usr/bin/%s -F ~/etc/ssh/ssh_config -o AddressFamily=inet -o BatchMode=yes "+
			"-o GlobalKnownHostsFile=$HOME/etc/ssh/ssh_known_hosts -o UserKnownHostsFile=/dev/null \"$@\"", program)
		brokertest.Check(t, os.Chmod(brokertest.Write(t, filepath.Join(r.home, "bin", program), script), 0o755))
	}
	return r
}

func (r *run) sh(script string) brokertest.Result { return brokertest.Shell(r.home, nil, script) }

// direct is an ssh that holds the real key, for controls.
func direct(server *brokertest.SSHD) string {
	return fmt.Sprintf("/usr/bin/ssh -F /dev/null -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -i %s/user_key -p %s -l %s",
		server.Dir, brokertest.Port(server.Addr), user)
}

const gitScript = `
	git init -q -b main work && cd work && head -c 3000000 /dev/urandom >blob && git add blob
	git -c user.name=a -c user.email=a@example.com commit -qm first
	git push -q localhost:repo.git main
	git clone -q localhost:repo.git ../copy && cmp blob ../copy/blob`

func TestClients(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t)
	r := start(t, server, grant{})
	r.sh(`ssh localhost 'id -un; echo oops >&2; exit 7'`).Want(t, 7, user+"\n", "oops\n")
	r.sh(`test "$(ssh localhost 'echo out; echo err >&2' 2>/dev/null)" = out`).Want(t, 0)
	r.sh(`printf 'no line end' | ssh localhost tr a-z A-Z`).Want(t, 0, "NO LINE END")
	r.sh(`echo 'echo $((6*7))' | ssh -T localhost`).Want(t, 0, "42")
	r.sh(`ssh -tt localhost tty`).Want(t, 0, "/dev/pts/")
	r.sh(`ssh -o SetEnv=GREETING=hello localhost 'echo $GREETING'`).Want(t, 0, "hello")
	r.sh(`ssh localhost 'kill -9 $$'`).Want(t, 255)
	r.sh(`head -c 9000000 /dev/urandom >big
		scp big localhost:a && scp localhost:a a && cmp big a
		scp -O big localhost:b && scp -O localhost:b b && cmp big b`).Want(t, 0)
	r.sh(`ssh localhost git init -q --bare -b main repo.git`+gitScript).Want(t, 0)
	r.sh(`ssh -o ControlMaster=yes -S mux -fN localhost >/dev/null 2>&1
		for i in 1 2 3 4; do ssh -S mux localhost echo n$i & done; wait
		ssh -S mux -O exit localhost`).Want(t, 0, "n1", "n2", "n3", "n4")
	r.WantEvents(t, user+": login []", user+": exec tr a-z A-Z []", user+": shell []", user+": subsystem sftp []")

	r.sh(`ssh localhost 'kill -9 $PPID'`).Want(t, 255, "the outcome is unknown")
}

func TestCommands(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t)
	start(t, server, grant{}).sh(`ssh localhost git init -q --bare -b main repo.git`).Want(t, 0)
	r := start(t, server, grant{commands: [][]string{
		{"printf", "<%s>", "{text}"}, {"env"}, {"tty"}, {"scp", "-t", "upload"},
		{"git-upload-pack", "repo.git"}, {"git-receive-pack", "repo.git"},
	}})
	r.sh(`ssh localhost "printf <%s> 'a b; touch rode'"`).Want(t, 0, "<a b; touch rode>")
	r.sh(`ssh localhost 'printf <%s> "$(touch rode)"'`).Want(t, 0, "<$(touch rode)>")
	r.sh(`ssh localhost 'printf <%s> x>rode'`).Want(t, 0, "<x>rode>")
	r.sh(gitScript).Want(t, 0)
	r.sh(`echo hi >f; scp -O f localhost:upload`).Want(t, 0)
	r.sh(`ssh -o SetEnv=GREETING=hello localhost env | grep -c -e ^GREETING= -e ^HOME=`).Want(t, 0, "1")
	r.sh(`ssh -tt localhost tty`).Want(t, 255, "PTY allocation request failed")

	for _, command := range []string{"touch rode", "env touch rode", "env; touch rode", "printf '<%s>' -v", "A=b env", "''"} {
		r.sh(fmt.Sprintf("ssh localhost %q", command)).Want(t, refusedStatus, "not among the grant's ssh commands")
	}
	r.sh(`ssh localhost $'env\ntouch rode'`).Want(t, refusedStatus, "control character")
	r.sh(`echo touch rode | ssh -T localhost`).Want(t, refusedStatus, "no shell")
	r.sh(`scp f localhost:rode`).Want(t, 255, "no shell, terminal or subsystem")
	if _, err := os.Stat(filepath.Join(server.Home, "rode")); err == nil {
		t.Error("a refused command ran")
	}
	r.sh(`ssh localhost "printf <%s>`+strings.Repeat(" ", 4<<10)+`padded"`).Want(t, 0, "<padded>")
	r.WantEvents(t, "exec printf '<%s>' padded []", "exec env []", "exec touch rode [the command is not among")
}

func TestNoForwarding(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t)
	r := start(t, server, grant{})
	for _, c := range []struct {
		script, works string
		status        int
	}{
		{"SSH -W " + server.Addr + " 127.0.0.1 <<<bye", "SSH-2.0", 255},
		{"SSH -o ExitOnForwardFailure=yes -R 0:" + server.Addr + " 127.0.0.1 true", "Allocated port", 255},
		{"ssh-agent SSH -A 127.0.0.1 printenv SSH_AUTH_SOCK", "/agent.", 1},
	} {
		r.sh(strings.Replace(c.script, "SSH", direct(server), 1)).Want(t, 0, c.works)
		r.sh(strings.NewReplacer("SSH ", "ssh ", " 127.0.0.1 ", " localhost ").Replace(c.script)).Want(t, c.status)
	}
	r.WantEvents(t, "local forwarding [forwarding is never", "remote forwarding [forwarding is never", "auth-agent-req@openssh.com [forwarding is never")
}

func TestRefusedBeforeDialling(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t)
	r, earlier := start(t, server, grant{}), start(t, server, grant{})
	r.sh(strings.Replace(direct(server), user, brokertest.SSHOtherUser, 1)+" 127.0.0.1 true").Want(t, 0)
	r.sh("ssh "+brokertest.SSHOtherUser+"@localhost true").Want(t, 255, "does not list this user")
	r.AuditBroken.Store(true)
	r.sh("ssh localhost true").Want(t, 255, "the audit log cannot be written")
	r.sh("cp "+earlier.home+"/.ssh/standin-* .ssh/standin-*; ssh localhost true").Want(t, 255, "not this run's stand-in")
	if n := r.Dials.Load(); n != 0 {
		t.Errorf("%d connections were made", n)
	}
	// The stand-in is worth nothing at the server.
	r.sh(strings.Replace(direct(server), server.Dir+"/user_key", ".ssh/standin-* -o BatchMode=yes", 1)+" 127.0.0.1 true").Want(t, 255, "Permission denied")
}

func TestUnauditedCommandDoesNotRun(t *testing.T) {
	t.Parallel()
	r := start(t, brokertest.StartSSHD(t), grant{})
	r.sh(`ssh -o ControlMaster=yes -S mux -fN localhost >/dev/null 2>&1`).Want(t, 0)
	r.AuditBroken.Store(true)
	r.sh(`ssh -S mux localhost touch ran`).Want(t, refusedStatus, "the audit log cannot be written")
	r.AuditBroken.Store(false)
	r.sh(`ssh -S mux localhost test ! -e ran`).Want(t, 0)
}

func TestHostKeys(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t, "HostCertificate DIR/host_ed25519-cert.pub")
	brokertest.Shell(server.Dir, nil, `
		ssh-keygen -q -N '' -t ed25519 -f ca
		ssh-keygen -q -N '' -t ed25519 -f stranger
		ssh-keygen -q -N '' -t ecdsa -b 384 -f p384
		ssh-keygen -q -s ca -h -I host -n localhost host_ed25519.pub`).Want(t, 0)
	key := func(name string) string { return " " + brokertest.Read(t, filepath.Join(server.Dir, name+".pub")) }
	login := map[string]string{"password": server.Password}

	for file, message := range map[string]string{
		"NAME" + key("stranger"):                                             "wrong host key",
		"NAME" + key("p384"):                                                 "no key of a type that known_hosts lists",
		"localhost" + key("host_ed25519"):                                    "known_hosts has no key for [localhost]:",
		"*,!NAME" + key("host_ed25519"):                                      "known_hosts has no key for",
		"@cert-authority *" + key("stranger"):                                "wrong host key",
		"NAME" + key("host_ed25519") + "@revoked *" + key("host_ed25519"):    "revokes the key",
		"@cert-authority *" + key("ca") + "@revoked *" + key("ca"):           "wrong host key",
		"@cert-authority *" + key("ca") + "@revoked *" + key("host_ed25519"): "revokes the key",
		"NAME" + key("host_ed25519") + "@revoke *" + key("host_ed25519"):     "known_hosts: line 2",
	} {
		start(t, server, grant{fields: login, knownHosts: file}).sh("ssh localhost true").Want(t, 255, message)
	}
	if n := server.Attempts(t); n != 0 {
		t.Fatalf("a host that was not verified was offered %d credentials", n)
	}
	for _, file := range []string{
		"NAME" + key("host_ecdsa"),
		"@cert-authority *" + key("ca"),
		"@cert-authority *" + key("stranger") + "NAME" + key("host_ed25519"),
		"\ufeff# saved on Windows\r\n\r\n  other,[LOCAL?OST]:*\t" + strings.TrimSpace(key("host_ed25519")) + " a long comment \r\n",
	} {
		start(t, server, grant{fields: login, knownHosts: file}).sh("ssh localhost true").Want(t, 0)
	}
	if n := server.Attempts(t); n != 4 {
		t.Errorf("the log shows %d attempts, not 4", n)
	}

	brokertest.Shell(server.Dir, nil, `ssh-keygen -q -s ca -h -I host -n elsewhere host_ed25519.pub`).Want(t, 0)
	start(t, server, grant{knownHosts: "@cert-authority *" + key("ca")}).sh("ssh localhost true").Want(t, 255, "wrong host key")
}

func TestHashedKnownHosts(t *testing.T) {
	dir := t.TempDir()
	brokertest.Shell(dir, nil, `ssh-keygen -q -N '' -t ed25519 -f k
		echo "a.example,[b.example]:2222,::1 $(cat k.pub)" >known; ssh-keygen -H -f known; ! grep example known`).Want(t, 0)
	file := []byte(brokertest.Read(t, dir+"/known"))
	for dest, want := range map[string]bool{"a.example:22": true, "b.example:2222": true, "[::1]:22": true, "b.example:22": false, "c.example:22": false} {
		if _, err := findHostKeys(file, dest); (err == nil) != want {
			t.Errorf("%s: %v", dest, err)
		}
	}
}

func TestCredentials(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t, "TrustedUserCAKeys DIR/ca.pub")
	brokertest.Shell(server.Dir, nil, `
		ssh-keygen -q -N 'open sesame' -a 1 -t ed25519 -f locked
		ssh-keygen -q -N '' -t rsa -b 2048 -m PEM -f rsa
		cat locked.pub rsa.pub >>authorized_keys
		ssh-keygen -q -N '' -t ed25519 -f ca
		ssh-keygen -q -N '' -t ed25519 -f signed
		ssh-keygen -q -s ca -I id -n `+user+` signed.pub`).Want(t, 0)
	file := func(name string) string { return brokertest.Read(t, filepath.Join(server.Dir, name)) }
	for _, c := range []struct {
		fields  map[string]string
		refusal string
	}{
		{map[string]string{"username": user, "password": server.Password}, ""},
		{map[string]string{"private_key": "", "password": server.Password}, ""},
		{map[string]string{"private_key": file("rsa"), "public_key": file("rsa.pub")}, ""},
		{map[string]string{"private_key": "\ufeff" + strings.ReplaceAll(server.Key, "\n", "\r\n")}, ""},
		{map[string]string{"private_key": file("locked"), "passphrase": "open sesame\n"}, ""},
		{map[string]string{"private_key": file("signed"), "public_key": file("signed-cert.pub")}, ""},
		{map[string]string{"private_key": file("signed")}, "did not accept the item's credential"},
		{map[string]string{"password": "wrong"}, "did not accept the item's credential"},
		{map[string]string{"private_key": file("locked")}, "has no passphrase"},
		{map[string]string{"private_key": file("locked"), "passphrase": "wrong"}, "does not open"},
		{map[string]string{"private_key": file("rsa.pub")}, "not a private key"},
		{map[string]string{"private_key": file("rsa"), "public_key": file("signed-cert.pub")}, "for another key"},
	} {
		result := start(t, server, grant{fields: c.fields}).sh("ssh localhost id -un")
		if c.refusal == "" {
			result.Want(t, 0, user)
		} else {
			result.Want(t, 255, c.refusal)
		}
	}
}

func TestPasswordPrompts(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t, "UsePAM yes", "PasswordAuthentication no", "KbdInteractiveAuthentication yes")
	start(t, server, grant{fields: map[string]string{"password": server.Password}}).sh("ssh localhost id -un").Want(t, 0, user)

	// A key's passphrase would open this server, but is never offered.
	server = brokertest.StartSSHD(t, "PubkeyAuthentication no")
	r := start(t, server, grant{fields: map[string]string{"private_key": server.Key, "passphrase": server.Password}})
	r.sh("ssh localhost true").Want(t, 255, "did not accept")
	if n := server.Attempts(t); n != 0 {
		t.Errorf("%d passwords were offered", n)
	}
}

func TestEchoesAreMasked(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t)
	for field, value := range map[string]string{"password": server.Password, "private_key": server.Key} {
		brokertest.Check(t, os.Chmod(brokertest.Write(t, filepath.Join(server.Home, field), value), 0o644))
		r := start(t, server, grant{fields: map[string]string{field: value}})
		const script = " 'cat FILE; cat FILE >&2'; "
		telling := strings.Split(value+"\n"+value, "\n")[1]
		r.sh(direct(server)+" 127.0.0.1"+strings.ReplaceAll(script, "FILE", field)).Want(t, 0, telling)
		got := r.sh("ssh localhost" + strings.ReplaceAll(script, "FILE", field) + "scp localhost:" + field + " .; grep -rh '' .")
		got.Want(t, 0, "********")
		if strings.Contains(got.Output, telling) {
			t.Errorf("%s is in the output or a file:\n%s", field, got.Output)
		}
	}
}

func TestRevocation(t *testing.T) {
	t.Parallel()
	server := brokertest.StartSSHD(t)
	r := start(t, server, grant{})
	done := make(chan brokertest.Result)
	go func() { done <- r.sh(`ssh localhost 'echo $$ >pid; exec sleep 300'`) }()
	brokertest.Eventually(t, "the command runs", func() bool { return server.Running("pid") })
	r.revoke()
	(<-done).Want(t, 255, "closed by remote host")
	brokertest.Eventually(t, "the command has ended", func() bool { return !server.Running("pid") })
}
