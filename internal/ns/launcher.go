package ns

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"os/signal"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sirupsen/logrus"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/link"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/seccomp"
	"abadge-sandbox/policies"
)

// launcher is the privileged process. It holds no stored secret.
type launcher struct {
	Config
	conn *link.Conn
	pool *pool

	loading sync.Mutex
	policy  atomic.Pointer[policy.Policy] // the last valid one
}

func runLauncher() error {
	// A service manager may signal every process at once. The launcher stops
	// when the keeper hangs up, so that the keeper can record outcomes first.
	signal.Notify(make(chan os.Signal, 1), unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGPIPE)
	logrus.SetOutput(io.Discard)
	unix.Umask(0)
	conn, err := link.New(os.NewFile(3, "keeper"), toLauncherLimit)
	if err != nil {
		return err
	}
	config, dirs, err := link.Receive[Config](conn)
	if err != nil {
		return err
	}
	caps := cgroupSet{name: config.CgroupName, v2: config.CgroupV2, dirs: dirs}
	defer caps.remove()
	l := &launcher{Config: config, conn: conn}
	features, err := l.prepare(caps)
	if err != nil {
		return link.Send(conn, reply{Error: asError(err)})
	}
	defer l.pool.close()
	if err := link.Send(conn, reply{Features: features}); err != nil {
		return err
	}
	for {
		r, files, err := link.Receive[request](conn)
		if errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) {
			return nil
		} else if err != nil {
			return err
		} else if len(files) > 0 || !r.wellFormed() {
			return errors.New("the keeper sent a message that is not in the list")
		}
		go l.serve(r)
	}
}

func (r request) wellFormed() bool {
	set := slices.DeleteFunc([]bool{r.Load, r.Open != "", len(r.Claim) > 0, r.Kill != 0}, func(is bool) bool { return !is })
	return len(set) == 1
}

func (l *launcher) prepare(caps cgroupSet) (*Features, error) {
	filter, err := seccomp.Compile(policies.Seccomp, runtime.GOARCH)
	if err != nil {
		return nil, err
	}
	if err := prepareStage(); err != nil {
		return nil, err
	}
	// libcontainer hands this on to its own stage, which needs one thread.
	if err := os.Setenv("GOMAXPROCS", "1"); err != nil {
		return nil, err
	}
	b := newBuilder(l.Privileged, l.Policy.Caller != nil, filter, caps)
	l.pool = newPool(b, l.Pool)
	if l.Pool {
		probe, err := b.build(spec{agent: &policy.Agent{}, Confinement: policy.Confinement{Memory: 1 << 30, Pids: 16, Scratch: 1 << 24}})
		if err != nil {
			return nil, err
		}
		probe.kill()
	}
	return &Features{Cgroups: caps.usable(), NoSwap: b.noSwap || caps.usable()}, nil
}

func (l *launcher) serve(r request) {
	var file *os.File
	var err error
	answer := reply{Seq: r.Seq}
	switch {
	case r.Load:
		file, err = l.load(&answer)
	case r.Open != "":
		file, err = l.open(r.Open)
	case r.Kill != 0:
		l.pool.kill(r.Kill)
	default:
		answer.Sandbox, file, err = l.claim(r.Claim)
	}
	var files []*os.File
	if err != nil {
		answer.Error = asError(err)
	} else if file != nil {
		files = append(files, file)
	}
	if link.Send(l.conn, answer, files...) != nil {
		// The keeper would wait for ever. Hanging up ends the daemon instead.
		l.conn.Close()
	}
	link.Close(files)
}

func asError(err error) *Error {
	if known, ok := errors.AsType[*Error](err); ok {
		return known
	}
	return &Error{Public: "cannot make a sandbox; the daemon's log says why", Detail: err.Error()}
}

func (l *launcher) load(answer *reply) (*os.File, error) {
	l.loading.Lock()
	defer l.loading.Unlock()
	watch := policyfs.NewWatch()
	p, snapshot, err := policyfs.Load(l.Policy, watch)
	if answer.Unwatched = watch.Blind; watch.Blind {
		watch.Close()
		watch.File = nil
	}
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		answer.Problems = problems
		return watch.File, nil
	} else if err != nil {
		watch.Close()
		return nil, err
	}
	answer.Snapshot = &snapshot
	l.policy.Store(p)
	var wanted []spec
	for _, name := range slices.Sorted(maps.Keys(p.Grants)) {
		wanted = append(wanted, specFor([]*policy.Grant{p.Grants[name]}))
	}
	l.pool.expect(wanted)
	return watch.File, nil
}

func (l *launcher) open(name string) (*os.File, error) {
	if p := l.policy.Load(); p != nil && p.Sources[name].Path != "" {
		f, err := policyfs.OpenRegular(p.Sources[name].Path)
		if err != nil {
			return nil, &Error{Public: "cannot open a file that the policy names", Detail: err.Error()}
		}
		return f, nil
	}
	return nil, &Error{Public: "the policy names no such file", Changed: true}
}

func (l *launcher) claim(refs []GrantRef) (uint64, *os.File, error) {
	p := l.policy.Load()
	var grants []*policy.Grant
	for _, ref := range refs {
		if p == nil || p.Grants[ref.Name] == nil || p.Grants[ref.Name].Fingerprint != ref.Fingerprint {
			return 0, nil, &Error{Public: "the policy has changed", Changed: true}
		}
		if grants = append(grants, p.Grants[ref.Name]); p.Grants[ref.Name].Agent != grants[0].Agent {
			return 0, nil, fmt.Errorf("the grants are for different agents")
		}
	}
	b, err := l.pool.claim(specFor(grants))
	if err != nil {
		return 0, nil, err
	}
	return b.id, b.link, nil
}
