package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"text/tabwriter"
	"time"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/wire"
)

// A contender is one way to run /usr/bin/true, and the times that it took.
type contender struct {
	name string
	once func()
	ms   []float64
}

func (c *contender) time() {
	began := time.Now()
	c.once()
	c.ms = append(c.ms, time.Since(began).Seconds()*1000)
}

func (c *contender) percentile(p int) float64 {
	return slices.Sorted(slices.Values(c.ms))[min(len(c.ms)*p/100, len(c.ms)-1)]
}

func (c *contender) mean() (mean float64) {
	for _, ms := range c.ms {
		mean += ms / float64(len(c.ms))
	}
	return mean
}

func program(b *testing.B, name string, argv ...string) *contender {
	return &contender{name: name, once: func() { must(b, exec.Command(argv[0], argv[1:]...).Run()) }}
}

func bubblewrap(b *testing.B) *contender {
	argv := []string{needProgram(b, "bwrap"), "--unshare-all", "--ro-bind", "/usr", "/usr", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"}
	for _, dir := range []string{"lib", "lib64"} {
		argv = append(argv, "--symlink", "usr/"+dir, "/"+dir)
	}
	return program(b, "bwrap --unshare-all", append(argv, "/usr/bin/true")...)
}

// runc uses the configuration that 'runc spec' writes, with the host's /usr.
func runc(b *testing.B) *contender {
	needRoot(b)
	path, bundle := needProgram(b, "runc"), b.TempDir()
	must(b, exec.Command(path, "spec", "--bundle", bundle).Run())
	edit := `cd "$0" && mkdir rootfs && ln -s usr/lib usr/lib64 rootfs && jq '.process += {terminal: false, args: ["/usr/bin/true"]}
		| .mounts += [{destination: "/usr", type: "bind", source: "/usr", options: ["rbind", "ro"]}]' config.json >new && mv new config.json`
	must(b, exec.Command("sh", "-c", edit, bundle).Run())
	return program(b, "runc run", path, "--root", bundle+"/state", "run", "--bundle", bundle, filepath.Base(filepath.Dir(bundle)))
}

// useSecret times a whole call, from writing the request to a running front to
// reading its reply.
func (h *host) useSecret(name, grant string) *contender {
	f := h.rawFront()
	request := toolCall(1, "use_secret", args{"itemId": "token", "grant": grant, "command": "/usr/bin/true"})
	return &contender{name: name, once: func() {
		f.send(request)
		if line, err := f.out.ReadString('\n'); err != nil || !strings.Contains(line, `"exitCode":0,`) {
			h.t.Fatal(line, err)
		}
	}}
}

// race times the contenders by turns, burst calls at a time, and compares each
// with those named in against.
func race(b *testing.B, rounds, burst int, pause time.Duration, contenders []*contender, against ...*contender) {
	for range rounds {
		for _, c := range contenders {
			time.Sleep(pause)
			for range burst {
				c.time()
			}
		}
	}
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprintf(w, "\n%s, %d calls each\tp50 ms\tp99 ms\tcalls/s\t", b.Name(), rounds*burst)
	for _, other := range against {
		fmt.Fprintf(w, "p50 : %s\t", other.name)
	}
	for _, c := range contenders {
		fmt.Fprintf(w, "\n%s\t%.2f\t%.2f\t%.0f\t", c.name, c.percentile(50), c.percentile(99), 1000/c.mean())
		for _, other := range against {
			fmt.Fprintf(w, "%.2f\t", c.percentile(50)/other.percentile(50))
		}
	}
	fmt.Fprintln(w)
	must(b, w.Flush())
	b.ReportMetric(0, "ns/op")
}

const betweenCalls = 100 * time.Millisecond

func peers(b *testing.B) []*contender {
	h := newHost(b, multiUser)
	h.serve(h.webService(says("")).brokered(), open())
	return []*contender{
		program(b, "bare exec", "/usr/bin/true"), bubblewrap(b), runc(b),
		h.useSecret("use_secret, open", "scripts"), h.useSecret("use_secret, brokered", "api"),
	}
}

func BenchmarkSpaced(b *testing.B) {
	all := peers(b)
	race(b, 100, 1, betweenCalls, all, all[1], all[2])
}

// The pool holds three sandboxes at most, so nearly every call finds it empty.
func BenchmarkBackToBack(b *testing.B) {
	all := peers(b)
	race(b, 3, 100, betweenCalls, all, all[1], all[2])
}

func BenchmarkFrontStart(b *testing.B) {
	h := newHost(b, multiUser)
	h.serve(open())
	front, bwrap := &contender{name: "mcp, from start to tools/list", once: func() {
		if h.rawFront().ask(`{"jsonrpc":"2.0","id":1,"method":"tools/list"}`+"\n").Result == nil {
			b.Fatal("no tools")
		}
	}}, bubblewrap(b)
	race(b, 50, 1, betweenCalls, []*contender{bwrap, front}, bwrap)
}

func BenchmarkWorkspaceSize(b *testing.B) {
	var both []*contender
	for _, files := range []int{0, 100_000} {
		h := newHost(b, multiUser)
		for i := range files {
			dir := fmt.Sprint(h.workspace, "/", i/1000)
			must(b, os.MkdirAll(dir, 0o755))
			must(b, os.WriteFile(fmt.Sprint(dir, "/", i), nil, 0o644))
		}
		h.serve(open())
		both = append(both, h.useSecret(fmt.Sprint(files, " files"), "scripts"))
	}
	must(b, exec.Command("sync").Run())
	race(b, 100, 1, betweenCalls, both, both[0])
}

func BenchmarkStoreSize(b *testing.B) {
	var both []*contender
	for _, size := range []struct{ items, grants, rows int }{{10, 10, 10}, {10_000, 1000, 1_000_000}} {
		h := newHost(b, multiUser)
		var env strings.Builder
		for i := range size.items - 1 {
			fmt.Fprintf(&env, "ITEM_%d=value\n", i)
		}
		h.adminWith(env.String(), "import", "-").ok()
		for i := range size.grants - 1 {
			h.ownerFile(fmt.Sprintf("policy.d/%d.toml", i), grant(fmt.Sprint("g", i), "open", fmt.Sprint("ITEM_", i)))
		}
		h.fillAudit(size.rows)
		h.serve(open())
		both = append(both, h.useSecret(fmt.Sprintf("%d items, %d grants, %d rows", size.items, size.grants, size.rows), "scripts"))
	}
	must(b, exec.Command("sync").Run())
	race(b, 200, 1, betweenCalls/2, both, both[0])
}

// fillAudit adds rows like those of past calls, and a journal entry for every two.
func (h *host) fillAudit(rows int) {
	log, err := audit.Open(h.home+"/state/audit.db", false)
	must(h.t, err)
	batch := make([]audit.Row, min(rows, 10_000))
	for range rows / len(batch) {
		for i := range batch {
			batch[i] = audit.Row{
				Agent: "builder", Surface: audit.MCP, Event: "access.mount_env", Result: audit.Allowed, ItemID: fmt.Sprintf("%036d", i),
				Meta: wire.EntryMeta{RunID: audit.NewRunID(), Grant: "scripts", Argv: []string{"/usr/bin/true"}},
			}
		}
		must(h.t, log.Append(batch...))
	}
	must(h.t, log.Close())
	result, _ := json.Marshal(wire.Run{Status: wire.Exited})
	h.tamper("audit.db", fmt.Sprintf(`INSERT INTO runs SELECT line ->> '$.meta.runId', 'builder', id, hex(randomblob(32)), '%s'
		FROM log WHERE id %% 2 = 0 AND line ->> 'agentId' = 'builder'`, result))
}

func BenchmarkIdle(b *testing.B) {
	h := newHost(b, multiUser)
	policy := []string{open()}
	var agents []int
	for i := range 99 {
		uid, workspace := newUID(), fmt.Sprint(h.dir, "/work", i)
		h.mkdir(workspace, uid)
		agents = append(agents, uid)
		policy = append(policy, fmt.Sprintf("[agent.a%d]\nuser = '%d'\nworkspace = %q\n[grant.g%[1]d]\nlevel = 'open'\nagent = 'a%[1]d'\nitem = 'token'", i, uid, workspace))
	}
	h.serve(policy...).session.Close()
	for _, uid := range agents {
		h.execute(h.command(uid, binary, "run", "--item", "token", "--", "true")).ok()
	}
	time.Sleep(2 * time.Second)
	family := append(descendants(h.keeperPID()), h.keeperPID())
	cpu := func() (total time.Duration) {
		for _, pid := range family {
			stats, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
			for _, path := range stats {
				data, err := os.ReadFile(path)
				must(b, err)
				total += time.Duration(decode[int64](b, strings.Fields(string(data))[0]))
			}
		}
		return total
	}
	const idle = 10 * time.Second
	before, kB := cpu(), 0
	time.Sleep(idle)
	used := cpu() - before
	for _, pid := range family {
		kB += procNumber(pid, "smaps_rollup", "Pss")
	}
	fmt.Printf("\nIdle after one call by each of 100 agents: %d processes, %.1f MB PSS, %v of CPU in %v\n", len(family), float64(kB)*1024/1e6, used, idle)
	b.ReportMetric(0, "ns/op")
}
