package integration

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"abadge-sandbox/internal/wire"
)

// The defaults are the short version. 'make soak' raises them.
var (
	soakCalls = flag.Int("soak.calls", 300, "mixed calls to make")
	soakKills = flag.Int("soak.kills", 24, "processes to kill")
	soakSeed  = flag.Uint64("soak.seed", 1, "seed of the soak's choices")
)

// usage is what a daemon holds.
type usage struct {
	descriptors, goroutines, processes, mounts, cgroups int
}

// settled returns what the daemon holds when nothing has changed for a while.
// The pool's size varies with what was last asked for, so each of its sandboxes
// is left out, together with what the launcher holds for it.
func (h *host) settled() (now usage) {
	count := func(glob string, a ...any) int {
		found, _ := filepath.Glob(fmt.Sprintf(glob, a...))
		return len(found)
	}
	measure := func() usage {
		keeper, launcher := h.keeperPID(), h.launcherPID()
		pool := children(launcher)
		mounts, _ := os.ReadFile(fmt.Sprintf("/proc/%d/mountinfo", launcher))
		u := usage{
			descriptors: count("/proc/%d/fd/*", keeper), processes: len(descendants(keeper)) - len(pool),
			mounts: strings.Count(string(mounts), "\n"), goroutines: h.status().Load.Goroutines,
		}
		// Its link and a pidfd. The launcher also caches up to 32 user namespaces.
		fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", launcher))
		others := slices.DeleteFunc(slices.Clone(fds), func(fd string) bool {
			target, _ := os.Readlink(fd)
			return strings.HasPrefix(target, "user:")
		})
		u.descriptors += max(len(others), len(fds)-32) - 2*len(pool)
		if len(pool) > 6 {
			u.processes += len(pool)
		} else if len(pool) > 0 && h.status().Caps == "cgroups" {
			u.cgroups = count("%s/[0-9]*", filepath.Dir(cgroupOf(h.t, pool[0]))) - len(pool)
		}
		return u
	}
	for same := 0; same < 5; same++ {
		time.Sleep(100 * time.Millisecond)
		if next := measure(); next != now {
			now, same = next, 0
		}
	}
	return now
}

// A soakAgent has an item whose every version starts with the agent's name.
type soakAgent struct {
	name string
	uid  int
}

func (a soakAgent) value(version int) string { return fmt.Sprintf("%s-%s-%d", a.name, canary, version) }

// check passes only if the run has its own value, and no trace of another run.
func (a soakAgent) check(value string) string {
	return fmt.Sprintf(`v=%s; test "${v%%%%-*}" = %s && test -z "$(ls -A /tmp/mark ~ /dev/shm mark 2>/dev/null | grep -v :$)" &&
		test "$(cat /proc/[0-9]*/environ /run/secrets/*/* 2>/dev/null | grep -ao 'agent.-canary' | sort -u)" = %[2]s-canary &&
		echo $v | tee /tmp/mark ~/mark /dev/shm/mark >mark`, value, a.name)
}

func (a soakAgent) policy(h *host, s *webService, edit int) string {
	return strings.ReplaceAll(fmt.Sprintf("[agent.builder]\nuser = '%d'\nworkspace = '%s/%s'\n", a.uid, h.dir, a.name)+
		grant(a.name+"-open", "open", a.name, `rate = "100000/s"`, fmt.Sprintf(`description = "edit %d"`, edit))+
		grant(a.name+"-api", "brokered", a.name, `rate = "100000/s"`, "env = 'TOKEN'", fmt.Sprintf("http = ['%s/%s']", s.url, a.name))+
		grant(a.name+"-churn", "open", a.name, `rate = "100000/s"`, fmt.Sprintf(`set_env = { EDIT = "%d" }`, edit)), "builder", a.name)
}

// call makes one call of a random kind, and returns what was wrong with it.
func (a soakAgent) call(c *client, s *webService, random *rand.Rand) string {
	use := shell(a.check("$ABADGE_SECRET")).with(args{"itemId": a.name, "grant": a.name + "-open"})
	tool, want, churn := "use_secret", `"exitCode":0,`, false
	switch random.IntN(12) {
	case 0:
		use = use.with(shell(a.check("$(cat $ABADGE_SECRET)"))).with(args{"itemId": a.name, "delivery": "file"})
	case 1:
		text, refusal := c.try("mount_secret", args{"itemId": a.name, "grant": a.name + "-open"})
		if refusal != nil {
			return refusal.Message
		}
		id := decode[wire.Mount](c.t, text).MountID
		defer func() { _, _ = c.try("release_mount", args{"mountId": id}) }()
		use = withMount(id, a.check("$(cat $1)"))
	case 2:
		use = shell(curlWithToken + "-f " + s.url + "/" + a.name).with(args{"itemId": a.name})
	case 3:
		text, refusal := c.try(tool, sleeper.with(args{"itemId": a.name, "grant": a.name + "-open"}))
		if refusal != nil {
			return refusal.Message
		}
		tool, use, want = "cancel_run", args{"runId": decode[wire.Run](c.t, text).RunID}, `"cancelled"`
	case 4:
		use, want = use.with(args{"command": "sleep", "args": []string{"300"}, "timeoutSeconds": 0.01}), `"timeout"`
	case 5:
		use, want = use.with(args{"itemId": "token"}), string(wire.PermissionDenied)
	case 6:
		tool, use, want = []string{"list_items", "list_grants", "get_audit"}[random.IntN(3)], nil, "{"
	case 7:
		use, churn = use.with(args{"grant": a.name + "-churn"}), true
	case 8:
		use["callId"] = fmt.Sprint(random.Uint64())
	}
	text, refusal := c.try(tool, use)
	if refusal != nil {
		text = string(refusal.Code) + " " + refusal.Message
	}
	if strings.Contains(text, want) || churn && (strings.Contains(text, `"revoked"`) || strings.Contains(text, "changed while it was starting")) {
		return ""
	}
	return fmt.Sprintf("%.100v: %s", use, text)
}

func TestSoakMixedCalls(t *testing.T) {
	h := newHost(t, multiUser)
	s := h.webService(func(w http.ResponseWriter, r *http.Request) {
		if !strings.HasPrefix(r.Header.Get("Authorization"), "Bearer "+r.URL.Path[1:]+"-"+canary) {
			t.Error("the service got no value, or another agent's")
		}
	})
	var agents []soakAgent
	for i := range 4 {
		a := soakAgent{fmt.Sprint("agent", i), newUID()}
		agents = append(agents, a)
		h.mkdir(h.dir+"/"+a.name, a.uid)
		h.addItem(a.name, a.value(0))
		h.ownerFile("policy.d/"+a.name+".toml", a.policy(h, s, 0))
	}
	h.serve(s.network())
	var clients []*client
	for i := range 64 {
		clients = append(clients, h.connectTo(h.command(agents[i%4].uid, binary, "mcp"), nil, nil))
	}
	round := func(calls int) {
		var left atomic.Int64
		left.Store(int64(calls))
		var callers sync.WaitGroup
		for i, c := range clients {
			random := rand.New(rand.NewPCG(*soakSeed, uint64(calls*64+i)))
			callers.Go(func() {
				for left.Add(-1) >= 0 && !t.Failed() {
					if wrong := agents[i%4].call(c, s, random); wrong != "" {
						t.Error(wrong)
					}
				}
			})
		}
		for edit := 1; left.Load() > 0 && !t.Failed(); edit++ {
			a := agents[edit%4]
			h.ownerFile("policy.d/"+a.name+".toml", a.policy(h, s, edit))
			h.adminWith(a.value(edit), "item", "update", a.name).ok()
			time.Sleep(200 * time.Millisecond)
		}
		callers.Wait()
	}
	memory := func() int {
		return procNumber(h.keeperPID(), "status", "RssAnon") + procNumber(h.launcherPID(), "status", "RssAnon")
	}
	// The first round makes what is made once: the CA, the threads, the heap.
	round(128)
	before, memoryBefore := h.settled(), memory()
	round(*soakCalls)
	after, memoryAfter := h.settled(), memory()
	t.Logf("%d calls: %+v and %d kB before, %+v and %d kB after", *soakCalls, before, memoryBefore, after, memoryAfter)
	if after != before || after.cgroups != 0 || memoryAfter > 2*memoryBefore {
		t.Error("the daemon holds more than it did")
	}
	h.admin("audit", "verify").ok()
	h.assertOnNoDisk(canary)
}

func TestSoakKills(t *testing.T) {
	h := newHost(t, multiUser)
	h.addItem("real", canary)
	h.serve(effectGrant, grant("real", "open", "real", `rate = "100000/s"`))
	random := rand.New(rand.NewPCG(*soakSeed, 0))
	acknowledged, items := map[string]wire.Run{}, []string{}
	c := h.connect()
	for i := range *soakKills {
		id := fmt.Sprint("call-", i)
		counted := shell("echo " + id + " >>count; sleep 0.01").with(args{"callId": id})
		exposed := shell("echo $ABADGE_SECRET | tee leak /tmp/leak; sleep 0.01").with(args{"itemId": "real", "delivery": []string{"env", "file"}[i%2]})
		var busy sync.WaitGroup
		var first string
		busy.Go(func() { first, _ = c.try("use_secret", counted) })
		busy.Go(func() { _, _ = c.try("use_secret", exposed) })
		busy.Go(func() {
			if h.adminWith(canary, "item", "add", id).code == 0 {
				items = append(items, id)
			}
		})
		family, inits := append(descendants(h.keeperPID()), h.keeperPID()), children(h.launcherPID())
		victims := [][]int{{c.front.Process.Pid}, {h.keeperPID()}, {h.launcherPID()}, inits}[i%4]
		if len(victims) == 0 {
			victims = []int{h.launcherPID()}
		}
		victim := victims[random.IntN(len(victims))]
		time.Sleep(time.Duration(random.Int64N(int64(25 * time.Millisecond))))
		daemonDies := victim == h.keeperPID() || !slices.Contains(inits, victim) && i%4 != 0
		// An init may have ended by itself meanwhile.
		_ = syscall.Kill(victim, syscall.SIGKILL)
		busy.Wait()
		if daemonDies {
			awaitDeath(t, family...)
			h.kill()
			h.start()
		} else if i%4 == 0 {
			c = h.connect()
		}
		again, refusal := c.try("use_secret", counted)
		if refusal != nil && refusal.Code != wire.OutcomeUnknown || first != "" && again != first {
			t.Fatalf("%s got %s, and its repeat %s%+v", id, first, again, refusal)
		} else if refusal == nil {
			acknowledged[id] = decode[wire.Run](t, again)
		}
	}

	eventually(t, "no run is left", func() bool { return h.status().Load.Runs == 0 })
	count, err := os.ReadFile(h.workspace + "/count")
	must(t, err)
	log, list := h.admin("audit", "--event", "run.end").ok(), h.admin("item", "list").ok()
	for i := range *soakKills {
		id := fmt.Sprint("call-", i)
		r, known := acknowledged[id]
		if ran := strings.Count(string(count), id+"\n"); ran > 1 || known && *r.ExitCode == 0 && ran != 1 || known && !strings.Contains(log, r.RunID) {
			t.Errorf("%s ran %d times, and was acknowledged as %+v", id, ran, r)
		}
	}
	if len(items) != *soakKills || strings.Count(list, "\ncall-") != len(items) || strings.Contains(list, "damaged") {
		t.Errorf("%d items were acknowledged, and there are:\n%s", len(items), list)
	}
	t.Logf("%d kills: %d calls had a known outcome", *soakKills, len(acknowledged))
	h.admin("audit", "verify").ok()
	h.assertOnNoDisk(canary)
}
