package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/link"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
)

func checkSandbox() []Finding {
	var host unix.Utsname
	_ = unix.Uname(&host)
	c := check{name: "sandbox"}
	c.failOn(probe("/", policy.NoWorkspace))
	return c.orOK("one ran on Linux %s, with its namespaces, seccomp filter, secret file and loopback", unix.ByteSliceToString(host.Release[:]))
}

// checkWorkspace mounts the real directory, since whether that works depends on
// its file system and on the mounts beneath it.
func checkWorkspace(agent *policy.Agent) []Finding {
	c := check{name: "workspace", subject: agent.Name}
	if agent.Workspace == "" {
		return nil
	}
	if info, err := os.Stat(agent.Workspace); err != nil || !info.IsDir() || account.Privileged() && account.Owner(info).UID != agent.UID {
		cure := fmt.Sprintf("run 'install -d -o %s %s'", agent.User, agent.Workspace)
		// Root would follow a link of the agent's, and give it whatever that leads to.
		if account.Privileged() && (policyfs.Writer{UID: agent.UID, Groups: agent.Groups()}).Reaches(filepath.Dir(agent.Workspace)) != "" {
			cure = "as the agent, never as root, remove what is there and make the directory"
		}
		c.add(Fail, cure, "%s is not a directory that the agent owns", agent.Workspace)
		return c.findings
	}
	c.failOn(probe(agent.Workspace, policy.Scratch))
	if len(c.findings) > 0 && !slices.ContainsFunc(agent.Grants, func(g *policy.Grant) bool { return g.Workspace == policy.Scratch }) {
		c.findings[0].Status = Warn // no grant asks for that yet
	}
	return c.orOK("a sandbox ran with %s as its scratch workspace", agent.Workspace)
}

// failOn records why a probe failed. The launcher's errors end in their cure.
func (c *check) failOn(err error) {
	if refusal, ok := errors.AsType[*ns.Error](err); ok {
		what, cure, _ := strings.Cut(refusal.Public, "; ")
		c.add(Fail, cmp.Or(cure, "see the requirements in docs/install.md"), "%s", &ns.Error{Public: what, Detail: refusal.Detail})
	} else if err != nil {
		c.add(Fail, "see the requirements in docs/install.md", "%v", err)
	}
}

// probe runs a command in a real sandbox, made by a launcher of its own.
func probe(dir string, mode policy.Workspace) error {
	caller := &policy.Caller{ID: account.Self(), Dir: dir}
	launcher, err := ns.Start(ns.Config{Policy: policyfs.Setup{
		Keeper: account.Keeper(), Only: &caller.ID, Caller: caller,
		Fixed: &policy.File{Path: "doctor", Data: fmt.Appendf(nil, "[grant.probe]\nlevel = 'open'\nitem = 'probe'\nworkspace = '%s'", mode)},
	}})
	if err != nil {
		return err
	}
	defer launcher.Close()
	snapshot, watch, err := launcher.LoadPolicy()
	if watch != nil {
		defer watch.Close()
	}
	if err != nil {
		return err
	}
	p, err := snapshot.Compile(caller)
	if err != nil {
		return err
	}
	sandbox, err := launcher.Claim([]ns.GrantRef{{Name: "probe", Fingerprint: p.Grants["probe"].Fingerprint}})
	if err != nil {
		return err
	}
	defer sandbox.Close()
	const file = policy.SecretsDir + "/probe"
	err = sandbox.Prepare(ns.Command{
		Argv: []string{"/bin/sh", "-c", "test -s " + file}, Dir: "/",
		Files:  []ns.File{{Path: file, Data: []byte("probe")}},
		Listen: []ns.Address{{Network: "tcp", Address: "127.0.0.2:443"}},
	})
	if err != nil {
		return err
	}
	streams, err := sandbox.Start()
	if err != nil {
		return err
	} else if streams != nil {
		defer link.Close(append(streams.Listeners, streams.Stdout, streams.Stderr))
	}
	exit, err := sandbox.Wait()
	if err == nil && exit.Code != 0 {
		err = fmt.Errorf("/bin/sh exited with status %d in a sandbox", exit.Code)
	}
	return err
}
