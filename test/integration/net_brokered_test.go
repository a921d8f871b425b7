package integration

import (
	"bufio"
	"crypto/ecdsa"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"slices"
	"strings"
	"testing"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/wire"
)

const curlWithToken = `curl -sS -H "Authorization: Bearer $TOKEN" `

func TestBrokeredCall(t *testing.T) {
	needProgram(t, "curl")
	eachMode(t, func(t *testing.T, h *host) {
		s := h.webService(wantsCanary(says("welcome")))
		c := h.serve(s.brokered(`workspace = "write"`, `query = ["key"]`, fmt.Sprintf(`deny = ["%s/admin/**"]`, s.url),
			`files = { "~/.netrc" = "machine api.test login x password {standin}" }`))
		c.prints("welcome", curlWithToken+s.url+"/a?page=private -o kept && cat kept")
		if kept, _ := os.ReadFile(h.workspace + "/kept"); string(kept) != "welcome\n" {
			t.Errorf("the workspace has %q", kept)
		}
		c.prints("welcome", "curl -sSn "+s.url)
		c.prints("welcome", `curl -sS "`+s.url+`?key=$TOKEN"`)
		c.prints("who are you?", "curl -sS "+s.url)
		c.exits(0, shell(`curl -f -u "x:$(cat "$TOKEN")" `+s.url).with(args{"delivery": "file"}))

		// A stand-in is good for one run.
		old := c.prints("abadge_standin_", `printf %s "$TOKEN"`)
		c.prints("a credential other than", "TOKEN="+old+"; "+curlWithToken+s.url)

		before := len(s.requests())
		r := c.exits(6, shell(curlWithToken+s.url+`/admin/$TOKEN; curl https://elsewhere.test`))
		if len(r.Blocked) != 2 || !strings.Contains(r.Blocked[0], "GET /admin/{standin}") || !strings.HasPrefix(r.Blocked[1], "elsewhere.test: ") ||
			!strings.Contains(c.output(r, "stdout"), s.url+"/admin/**") || len(s.requests()) != before {
			t.Errorf("blocked %q, and the service saw %q", r.Blocked, s.requests()[before:])
		}
		h.agent("run", "--item", "token", "--", "curl", "-f", s.url+"/admin").fails(22, "blocked: api.test")

		for _, want := range []string{"GET /a allowed", "GET /admin denied"} {
			if !slices.ContainsFunc(h.audit(), func(row audit.Row) bool {
				return row.Event == "network.http" && "https://"+row.Meta.Host == s.url && row.Meta.Action+" "+row.Result == want
			}) {
				t.Errorf("not audited: %s", want)
			}
		}
		if g := call[wire.Grants](c, "list_grants", nil).Grants[0]; len(g.HTTP) != 1 || len(g.Deny) != 1 || g.Headers[0] != "Authorization" {
			t.Errorf("list_grants says %+v", g)
		}
	})
}

// The service holds its second event back until the first has come out of run.
func TestRunStreamsEventsLive(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h, goOn := anyHost(t), make(chan struct{})
	s := h.webService(wantsCanary(func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, "data: one\n\n")
		w.(http.Flusher).Flush()
		select {
		case <-goOn:
			fmt.Fprintf(w, "data: %s\n\n", canary)
		case <-r.Context().Done():
		}
	}), func(s *httptest.Server) { s.EnableHTTP2 = true })
	h.serve(s.brokered())
	run := h.command(h.agentUID, binary, "run", "--item", "token", "--timeout", patience.String(), "--", "sh", "-c", curlWithToken+"-N "+s.url)
	stdout, err := run.StdoutPipe()
	must(t, err)
	must(t, run.Start())
	events := bufio.NewReader(stdout)
	first, _ := events.ReadString('\n')
	close(goOn)
	rest, _ := io.ReadAll(events)
	must(t, run.Wait())
	if got := first + string(rest); got != "data: one\n\ndata: "+strings.Repeat("*", len(canary))+"\n\n" {
		t.Errorf("got %q", got)
	}
}

func TestWithdrawingAGrantEndsItsConnections(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h, ended := anyHost(t), make(chan struct{})
	s := h.webService(func(_ http.ResponseWriter, r *http.Request) {
		<-r.Context().Done()
		close(ended)
	})
	c := h.serve(s.brokered())
	r := c.run(shell(curlWithToken + s.url).with(args{"background": true}))
	eventually(t, "the request arrives", func() bool { return len(s.requests()) > 0 })
	h.setPolicy("")
	if got := c.wait(r); got.Status != wire.Revoked {
		t.Fatalf("got %+v", got)
	}
	<-ended
}

func TestNetworkAtEveryLevel(t *testing.T) {
	curl := needProgram(t, "curl")
	eachMode(t, func(t *testing.T, h *host) {
		s := h.webService(says("hello"))
		plain := httptest.NewServer(says("hello"))
		defer plain.Close()
		at := func(name string) string { return fmt.Sprintf("https://%s:%d", name, s.port) }
		rules := fmt.Sprintf("http = ['GET %s/ok/**']\npublic = ['%s/**', '%s/**']\nconnect = ['raw.test:%d']\n", s.url, at("*.cdn.test"), plain.URL, s.port)
		c := h.serve(s.network("a.b.cdn.test", "raw.test", "other.test"),
			grant("brokered", "brokered", "token", rules), grant("open", "open", "token", rules),
			grant("pinned", "pinned", "token", rules, fmt.Sprintf(`commands = [[%q, "-f", "{url}"]]`, curl), `params = { url = "http[a-z0-9:/.]+" }`))
		for _, level := range []string{"brokered", "pinned", "open"} {
			for url, code := range map[string]int{
				s.url + "/ok": 0, at("a.b.cdn.test"): 0, plain.URL: 0,
				s.url + "/no":      22, // 403
				at("other.test"):   6,  // no such host
				at("raw.test"):     60, // the service's own certificate, which the sandbox does not trust
				"https://api.test": 7,  // no such port
			} {
				if r := c.exits(code, args{"itemId": "token", "grant": level, "command": curl, "args": []string{"-f", url}}); r.Blocked != nil {
					t.Errorf("blocked shows without output: %q", r.Blocked)
				}
			}
		}
		c.exits(0, shell("curl -fk "+at("raw.test")))
		if entries, _ := c.try("get_audit", args{"limit": 100}); strings.Contains(entries, "network.") {
			t.Error("the agent sees what commands chose, without output")
		}
		if !slices.ContainsFunc(h.audit(), func(row audit.Row) bool { return row.Event == "network.dns" && row.Meta.Host == "other.test" }) {
			t.Error("the operator does not see a refused name")
		}
	})
}

func TestAddressGuardAndLiterals(t *testing.T) {
	needProgram(t, "curl")
	eachMode(t, func(t *testing.T, h *host) {
		s := h.webService(wantsCanary(says("welcome")))
		// The address is reserved for documentation, and only the proxy is dialled.
		const literal = "192.0.2.10"
		forLiteral := h.webService(wantsCanary(says("by proxy")), func(server *httptest.Server) {
			cert, err := s.ca.Certificate(literal)
			must(t, err)
			server.TLS.Certificates[0] = *cert
		})
		h.env = []string{forLiteral.proxy(h)}
		c := h.serve(s.network(), grant("api", "brokered", "token", "env = 'TOKEN'", "output = true",
			fmt.Sprintf("http = ['%s/**', 'https://%s:6443/**']", s.URL, literal)))
		c.prints("welcome", curlWithToken+s.URL)
		c.prints("by proxy", curlWithToken+"https://"+literal+":6443")

		byName := fmt.Sprint("https://localhost:", s.port)
		h.setPolicy(s.network() + grant("api", "brokered", "token", "env = 'TOKEN'", "output = true", fmt.Sprintf("http = ['%s/**']", byName)))
		if r := c.exits(22, shell(curlWithToken+"-f "+byName)); len(s.requests()) != 1 || !strings.Contains(fmt.Sprint(r.Blocked), "[network] hosts") {
			t.Errorf("blocked %q, and the service saw %q", r.Blocked, s.requests())
		}
	})
}

func TestGrantCAAndClientCertificate(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h := anyHost(t)
	s := h.webService(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, "hello ", r.TLS.PeerCertificates[0].DNSNames[0])
	}, func(s *httptest.Server) { s.TLS.ClientAuth = tls.RequireAnyClientCert })
	stranger := h.webService(says(""))
	identity, err := stranger.ca.Certificate("robot")
	must(t, err)
	key, err := x509.MarshalECPrivateKey(identity.PrivateKey.(*ecdsa.PrivateKey))
	must(t, err)
	asPEM := func(kind string, der []byte) string {
		return h.ownerFile(kind, string(pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})))
	}
	h.admin("item", "add", "robot", "--kind", "certificate",
		"--field", "cert=@"+asPEM("CERTIFICATE", identity.Certificate[0]), "--field", "key=@"+asPEM("EC PRIVATE KEY", key)).ok()
	mutual := func(caFile string) string {
		return s.network() + grant("mtls", "brokered", "robot", "output = true", "client_cert = 'robot'",
			fmt.Sprintf("http = ['%s/**']\nca_file = %q", s.url, caFile))
	}
	fetch := shell("curl -sS " + s.url + `; echo " $ABADGE_SECRET"`).with(args{"itemId": "robot"})
	// As a Windows editor saves it.
	c := h.serve(mutual(h.ownerFile("ca.pem", "\ufeff"+strings.ReplaceAll(s.ca.PEM(), "\n", "\r\n"))))
	if got := c.output(c.exits(0, fetch), "stdout"); !strings.HasPrefix(got, "hello robot") || strings.Contains(got, "BEGIN") {
		t.Errorf("got %q", got)
	}
	// ca_file takes the place of [network] ca_files, which still trusts s.
	h.setPolicy(mutual(stranger.caFile))
	if got := c.output(c.exits(0, fetch), "stdout"); !strings.Contains(got, "not trusted") || len(s.requests()) != 1 {
		t.Errorf("got %q", got)
	}
	h.setPolicy(mutual(h.ownerFile("empty.pem", "")))
	c.refused(wire.SourceUnavailable, "use_secret", fetch)
	h.setPolicy(mutual(h.workFile("ca.pem", s.ca.PEM())))
	h.admin("policy", "check").fails(1, "can change this file")
}

func TestSeveralSecretsOnTheNetwork(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h := anyHost(t)
	s := h.webService(says("hello"))
	h.addItem("second", "second-value-1234567890")
	second := func(name, level string, keys ...string) string {
		return grant(name, level, "second", append(keys, "env = 'SECOND'", fmt.Sprintf("http = ['%s/second', '%[1]s/both']", s.url))...)
	}
	c := h.serve(s.network(), grant("first", "brokered", "token", "env = 'TOKEN'", "output = true", fmt.Sprintf("http = ['%s/first', '%[1]s/both']", s.url)),
		second("shown", "brokered", "output = true"), second("unshown", "brokered"), second("open", "open"))
	for with, want := range map[string]string{
		"shown":   "[GET api.test/first +value GET api.test/second GET api.test/both +value]",
		"unshown": "[GET api.test/both +value]",
		"open":    "[GET api.test/both +value]",
	} {
		before := len(s.requests())
		c.exits(0, shell(curlWithToken+fmt.Sprintf("%s/first %[1]s/second %[1]s/both", s.url)).with(args{"also": []args{{"itemId": "second", "grant": with}}}))
		if got := fmt.Sprint(s.requests()[before:]); got != want {
			t.Errorf("beside the grant %s the service saw %s", with, got)
		}
	}
	c.exits(0, shell(`curl -f --oauth2-bearer "$SECOND" `+s.url+"/second").with(args{"also": []args{{"itemId": "second", "grant": "shown"}}}))
	if rows := h.audit(); rows[len(rows)-2].Item != "second" || rows[len(rows)-2].Meta.Grant != "shown" {
		t.Errorf("the request is not put down to the item that went with it: %+v", rows[len(rows)-2])
	}
}

// A command that holds the value may put it in a name or a path.
func TestTrafficLogHoldsNoValue(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h := anyHost(t)
	s := h.webService(says("hello"))
	c := h.serve(s.network(strings.ToLower(canary)+".cdn.test"), open(fmt.Sprintf("public = ['https://*.cdn.test:%d/**']", s.port)))
	c.exits(0, shell(fmt.Sprintf(`getent hosts $ABADGE_SECRET.test; curl -f https://$ABADGE_SECRET.cdn.test:%d/$ABADGE_SECRET`, s.port)))
	log, stars := h.admin("audit").ok(), strings.Repeat("*", len(canary))
	if strings.Contains(log, strings.ToLower(canary)) || strings.Count(log, stars) != 3 {
		t.Errorf("logged %s", log)
	}
}

// More connections than are served at once, some of which never say a word.
func TestManyConnectionsLeaveNothingBehind(t *testing.T) {
	t.Parallel()
	needProgram(t, "node")
	needRoot(t) // to list the keeper's descriptors
	h := anyHost(t)
	s := h.webService(says("hello"))
	var names []string
	for i := range 300 {
		names = append(names, fmt.Sprint("n", i, ".cdn.test"))
	}
	c := h.serve(s.network(names...), grant("cdn", "brokered", "token", "output = true", fmt.Sprintf("public = ['https://*.cdn.test:%d/**']", s.port)))
	descriptors := func() int {
		entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", h.daemon.Process.Pid))
		must(t, err)
		return len(entries)
	}
	c.exits(0, shell("true"))
	before := descriptors()
	h.workFile("many.js", fmt.Sprintf(`const https = require("https"), net = require("net"), port = %d
		for (let i = 0; i < 20; i++) net.connect(port, "idle.cdn.test")
		const get = i => new Promise(done => https.get({host: "n" + i + ".cdn.test", port, agent: false}, r => done(r.resume().statusCode)))
		Promise.all(Array.from({length: 300}, (_, i) => get(i))).then(all => { console.log(new Set(all)); process.exit() })`, s.port))
	c.prints("Set(1) { 200 }", "node many.js")
	eventually(t, "the keeper has closed every socket", func() bool { return descriptors() <= before })
}

func TestLastBytesOfACommandArrive(t *testing.T) {
	t.Parallel()
	h := anyHost(t)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	var got lockedBuffer
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			_, _ = io.Copy(&got, conn)
			conn.Close()
		}
	}()
	c := h.serve(open(fmt.Sprintf("connect = ['%s']", l.Addr())))
	for range 10 {
		c.exits(0, args{"itemId": "token", "command": "bash", "args": []string{"-c", "printf x >/dev/tcp/" + strings.Replace(l.Addr().String(), ":", "/", 1)}})
	}
	eventually(t, "every byte arrives", func() bool { return got.String() == "xxxxxxxxxx" })
}

func TestNoProxy(t *testing.T) {
	t.Parallel()
	h := newHost(t, multiUser)
	s := h.webService(wantsCanary(says("welcome")))
	h.addItem("token", canary)
	h.setPolicy(grant("api", "brokered", "token", "env = 'TOKEN'", "output = true", fmt.Sprintf("ca_file = %q\nhttp = ['%s/**']", s.caFile, s.url)))
	// Dialled directly, the name leads to loopback, which the guard refuses.
	hosts := h.write(h.dir+"/hosts", "127.0.0.1 api.test\n", 0, 0o644)
	for exempt, want := range map[string]string{"other.test": "welcome", "api.test": "refused this request"} {
		h.env = []string{s.proxy(h), "NO_PROXY=" + exempt}
		h.startCommand(h.inNamespace("mount --bind "+hosts+" /etc/hosts", 0, "daemon"))
		h.connect().prints(want, curlWithToken+s.url)
		h.stop()
	}
}
