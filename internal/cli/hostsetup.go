package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/doctor"
	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/safetext"
	"abadge-sandbox/internal/store"
)

const service = program + ".service"

// A step is one change that host setup has found to be needed.
type step struct {
	what string
	do   func() error
}

// runStep is a step that runs a program.
func runStep(what string, argv ...string) step {
	return step{what, func() error {
		if out, err := exec.Command(argv[0], argv[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		return nil
	}}
}

func succeeds(argv ...string) bool { return exec.Command(argv[0], argv[1:]...).Run() == nil }

func missing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}

// hostSetup is what the command was asked for.
type hostSetup struct {
	*app
	home.Layout
	user, workspace string
}

func (a *app) hostCommand() *cobra.Command {
	h := hostSetup{app: a}
	cmd := &cobra.Command{
		Use: "setup", Short: "Make an agent's account, the store and the policy, and start the service", Args: arguments(),
		Long: "Make an agent's account and workspace, the store and the policy's agent, start the\n" +
			"service, and print the snippet for the agent's MCP client. Whatever exists is left as\n" +
			"it is, so it is safe to run again, or once for each agent. It grants nothing.",
	}
	cmd.Flags().StringVar(&h.user, "agent-user", "agent-2501", "the agent's account, and its `NAME` in the policy")
	cmd.Flags().StringVar(&h.workspace, "workspace", "", "the agent's workspace `DIR` (default /srv/NAME)")
	dryRun := cmd.Flags().Bool("dry-run", false, "say what would change, and change nothing")
	cmd.RunE = func(*cobra.Command, []string) (err error) {
		if h.Layout, err = a.layout(); err != nil {
			return err
		}
		steps, err := h.plan()
		if err != nil {
			return err
		}
		return h.apply(steps, *dryRun)
	}
	return group("host", "Prepare this host", cmd)
}

// apply talks on standard error, so that the snippet can be redirected.
func (h *hostSetup) apply(steps []step, dryRun bool) error {
	unix.Umask(0o022)
	for _, s := range steps {
		if dryRun {
			fmt.Fprintln(os.Stderr, "would", safetext.Line(s.what))
			continue
		}
		if err := s.do(); err != nil {
			return withHint(fmt.Errorf("cannot %s: %w", s.what, err), "mend that and run this again; it goes on from here")
		}
		fmt.Fprintln(os.Stderr, "done:", safetext.Line(s.what))
	}
	if len(steps) == 0 {
		fmt.Fprintln(os.Stderr, "Nothing to change.")
	}
	if !h.hasService() {
		fmt.Fprintf(os.Stderr, "No systemd service serves this store: run '%s daemon' as root.\n", program)
	}
	if dryRun {
		return nil
	}
	fmt.Fprintf(os.Stderr, "Next: '%[1]s item add', '%[1]s grant add' and '%[1]s doctor'.\nThe settings for an MCP client that runs as %s:\n", program, h.user)
	return h.printClientConfig(privateFlags{})
}

// plan only reads, and makes every refusal that it can before the first change.
func (h *hostSetup) plan() (steps []step, err error) {
	switch {
	case !account.Privileged():
		return nil, withHint(errors.New("host setup needs root"), "run it with sudo; for single-user mode, see '%s init'", program)
	case len(h.user) == 0 || len(h.user) > 32 || h.user[0] < 'a' || strings.Trim(h.user, "abcdefghijklmnopqrstuvwxyz0123456789_-") != "":
		return nil, errors.New("--agent-user: want up to 32 of a-z, 0-9, _ and -, starting with a letter")
	case h.user == account.Name:
		return nil, errors.New("--agent-user: that is the keeper's account")
	case h.workspace != "" && !filepath.IsAbs(h.workspace):
		return nil, errors.New("--workspace: want an absolute path")
	}
	if _, err := account.Lookup(account.Name); err != nil && missing(h.State) {
		steps = append(steps, runStep("make the keeper's account "+account.Name,
			"/usr/sbin/useradd", "--system", "--user-group", "--home-dir", home.System.State, "--shell", "/usr/sbin/nologin", account.Name))
	}
	id, err := account.Lookup(h.user)
	if err != nil {
		id.UID = -1
		steps = append(steps, runStep("make the account "+h.user,
			"/usr/sbin/useradd", "--system", "--user-group", "--create-home", "--key", "HOME_MODE=0700", "--shell", "/bin/bash", h.user))
	} else if err := fitForAgent(id); err != nil {
		return nil, err
	}
	agent, err := h.agentInPolicy(id)
	if err != nil {
		return nil, err
	} else if agent == nil {
		h.workspace = filepath.Clean(cmp.Or(h.workspace, "/srv/"+h.user))
	} else if h.workspace = agent.Workspace; h.workspace == "" {
		return append(steps, h.storeAndService()...), nil
	}
	info, err := os.Stat(h.workspace)
	fit := err == nil && info.IsDir() && account.Owner(info).UID == id.UID
	// Root must not make or hand over a directory by way of the agent's links.
	if at := (policyfs.Writer{UID: id.UID, Groups: id.Groups()}).Reaches(filepath.Dir(h.workspace)); !fit && at != "" {
		return nil, withHint(fmt.Errorf("%s is not a directory of %s's, who can change the way to it at %s", h.workspace, h.user, at),
			"make it as that account, or pass another --workspace")
	} else if missing(h.workspace) {
		steps = append(steps, step{"make the workspace " + h.workspace, h.makeWorkspace})
	} else if !fit {
		return nil, withHint(fmt.Errorf("%s exists, and is not a directory of %s's", h.workspace, h.user), "chown it, or pass another --workspace")
	}
	if agent == nil {
		steps = append(steps, step{fmt.Sprintf("add the agent %s in %s", h.user, h.agentFile()), h.addAgent})
	}
	return append(steps, h.storeAndService()...), nil
}

func fitForAgent(id account.ID) error {
	a, err := doctor.LookupAccount(id.UID)
	if err != nil {
		return err
	}
	for _, f := range doctor.CheckAccount(a) {
		if f.Status == doctor.Fail {
			return withHint(fmt.Errorf("the account %s %s", f.Subject, f.Detail), "%s", f.Cure)
		}
	}
	return nil
}

// agentInPolicy returns the agent that runs as id, or nil.
func (h *hostSetup) agentInPolicy(id account.ID) (*policy.Agent, error) {
	if missing(filepath.Join(h.Policy, policyfs.MainFile)) {
		return nil, nil
	}
	p, err := h.loadPolicy()
	if err != nil {
		return nil, err
	}
	agent := p.AgentOf(id.UID)
	if agent == nil && p.Agents[h.user] != nil {
		return nil, fmt.Errorf("the policy has an agent %s that runs as another account", h.user)
	} else if agent != nil && h.workspace != "" && filepath.Clean(h.workspace) != agent.Workspace {
		return nil, withHint(errors.New("--workspace: the policy gives this agent another"), "change it in %s", p.Place(policy.Key{"agent", agent.Name}).File)
	}
	return agent, nil
}

func (h *hostSetup) makeWorkspace() error {
	id, err := account.Lookup(h.user)
	if err = errors.Join(err, os.MkdirAll(filepath.Dir(h.workspace), 0o755)); err != nil {
		return err
	}
	if err := os.Mkdir(h.workspace, 0o700); err != nil {
		return err
	}
	return os.Lchown(h.workspace, id.UID, id.GID)
}

func (h *hostSetup) agentFile() string {
	return filepath.Join(h.Policy, policyfs.DropIns, "agent."+h.user+".toml")
}

func (h *hostSetup) addAgent() error {
	keys, err := toml.Marshal(map[string]string{"user": h.user, "workspace": h.workspace})
	if err = errors.Join(err, makeHome(h.Layout)); err != nil {
		return err
	}
	f, err := os.OpenFile(h.agentFile(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintf(f, "[agent.%s]\n%s", h.user, keys)
	if err = errors.Join(err, f.Close()); err == nil {
		_, err = h.loadPolicy()
	}
	if err != nil {
		// An invalid policy would stop the other agents.
		return errors.Join(err, os.Remove(h.agentFile()))
	}
	return nil
}

func (h *hostSetup) hasService() bool {
	return h.home == "" && !missing("/run/systemd/system") && succeeds("systemctl", "cat", service)
}

func (h *hostSetup) storeAndService() (steps []step) {
	if missing(filepath.Join(h.State, store.DatabaseFile)) {
		// In a process of its own, because it gives up root.
		steps = append(steps, runStep("make the store in "+h.State, "/proc/self/exe", "--home="+h.home, "init"))
	}
	if h.hasService() && (!succeeds("systemctl", "is-enabled", service) || !succeeds("systemctl", "is-active", service)) {
		steps = append(steps, runStep("enable and start "+service, "systemctl", "--quiet", "enable", "--now", service))
	}
	return steps
}
