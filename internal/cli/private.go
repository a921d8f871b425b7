package cli

import (
	"crypto/rand"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/keeper"
	"abadge-sandbox/internal/link"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/wire"
)

// privateFlags let run and mcp start a daemon for their own lifetime.
type privateFlags struct{ policy, audit string }

func (p *privateFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&p.policy, "policy", "", "start a private daemon with the policy in `FILE`; needs no init")
	cmd.Flags().StringVar(&p.audit, "audit", "", "with --policy, append the audit log to `FILE`")
}

// privateSetup reads the policy once, and makes this process its agent.
func privateSetup(path string) (policyfs.Setup, error) {
	caller := &policy.Caller{ID: account.Self()}
	setup := policyfs.Setup{Keeper: account.Keeper(), Only: &caller.ID, Caller: caller}
	var err error
	if caller.Dir, err = os.Getwd(); err != nil {
		return setup, err
	}
	for _, dir := range filepath.SplitList(os.Getenv("PATH")) {
		if info, err := os.Stat(dir); err == nil && info.IsDir() && filepath.IsAbs(dir) {
			caller.Path = append(caller.Path, filepath.Clean(dir))
		}
	}
	if path, err = filepath.Abs(path); err != nil {
		return setup, err
	}
	f, err := os.Open(path)
	if err != nil {
		return setup, err
	}
	defer f.Close()
	file, err := policyfs.Read(path, f)
	setup.Fixed = &file
	return setup, err
}

// privateStart is the one message from a front to its daemon. The audit file,
// if any, comes with it. The daemon answers once it serves, and stops when the
// front hangs up, however the front ends.
type privateStart struct {
	Policy policyfs.Setup
	Socket string
	Pool   bool
}

const privateDaemonName = "private-daemon"

// connect returns a client for the daemon that the flags mean, and what stops
// that daemon if it is a private one.
func (a *app) connect(flags privateFlags, manyCalls bool) (client *wire.Client, stop func(), err error) {
	if flags.policy == "" && flags.audit != "" {
		return nil, nil, errors.New("--audit goes with --policy")
	} else if flags.policy == "" {
		return a.client(), func() {}, nil
	}
	// An abstract socket leaves nothing behind. The keeper answers only this uid.
	start := privateStart{Socket: "@abadge-sandbox/" + rand.Text(), Pool: manyCalls}
	if start.Policy, err = privateSetup(flags.policy); err != nil {
		return nil, nil, err
	}
	var files []*os.File
	if flags.audit != "" {
		log, err := os.OpenFile(flags.audit, os.O_RDWR|os.O_CREATE, 0o644)
		if err != nil {
			return nil, nil, err
		}
		defer log.Close()
		files = append(files, log)
	}
	ours, theirs, err := link.Pair()
	if err != nil {
		return nil, nil, err
	}
	// Its own session, so that Ctrl-C reaches only the front.
	daemon := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{program, privateDaemonName}, Dir: "/",
		Stderr: os.Stderr, ExtraFiles: []*os.File{theirs}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	err = daemon.Start()
	theirs.Close()
	conn, connErr := link.New(ours, 16)
	if err = errors.Join(err, connErr); err != nil {
		return nil, nil, err
	}
	stop = func() {
		conn.Close()
		// It has reported its own errors.
		_ = daemon.Wait()
	}
	if err = link.Send(conn, start, files...); err == nil {
		_, _, err = link.Receive[wire.None](conn)
	}
	if err != nil {
		stop()
		return nil, nil, errors.New("the private daemon did not start")
	}
	return &wire.Client{Sockets: []string{start.Socket}}, stop, nil
}

func privateDaemonCommand() *cobra.Command {
	return &cobra.Command{Use: privateDaemonName, Hidden: true, Args: arguments(), RunE: func(cmd *cobra.Command, _ []string) error {
		conn, err := link.New(os.NewFile(3, "front"), 2*policy.MaxFileSize)
		if err != nil {
			return err
		}
		start, files, err := link.Receive[privateStart](conn)
		if err != nil {
			return err
		}
		private := &keeper.Private{Policy: start.Policy, Socket: start.Socket, Pool: start.Pool}
		if len(files) > 0 {
			private.Audit = files[0]
		}
		ctx, stop := untilSignalled(cmd.Context())
		defer stop()
		go func() {
			_, _ = io.Copy(io.Discard, conn)
			stop()
		}()
		ready := func() { _ = link.Send(conn, wire.None{}) }
		return keeper.Daemon{Log: newLogger(hclog.Warn), Private: private, Ready: ready}.Run(ctx)
	}}
}
