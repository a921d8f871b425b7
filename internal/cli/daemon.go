package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/keeper"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/wire"
)

func newLogger(level hclog.Level) hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Name: program, Level: level, Output: os.Stderr})
}

// untilSignalled ends when the process is asked to stop.
func untilSignalled(ctx context.Context) (context.Context, context.CancelFunc) {
	// A closed log must not kill the daemon in mid-call.
	signal.Notify(make(chan os.Signal, 1), unix.SIGPIPE)
	return signal.NotifyContext(ctx, unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
}

func (a *app) daemonCommand() *cobra.Command {
	return &cobra.Command{
		Use: "daemon", Short: "Serve agents, in the foreground", Args: arguments(),
		Long: "Serve agents, in the foreground, with the log on standard error. As root it serves\n" +
			"agents under other accounts. As anyone else it runs in single-user mode.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			l, err := a.layout()
			if err != nil {
				return err
			}
			ctx, stop := untilSignalled(cmd.Context())
			defer stop()
			// Without a service manager there is nobody to tell.
			ready := func() { _, _ = daemon.SdNotify(false, daemon.SdNotifyReady) }
			return keeper.Daemon{Log: newLogger(hclog.Info), Home: l, Ready: ready}.Run(ctx)
		},
	}
}

func (a *app) client() *wire.Client { return &wire.Client{Sockets: home.Sockets(a.home)} }

func (a *app) statusCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Say how the daemon is; exit 0 if it serves", Args: arguments()}
	asJSON := jsonFlag(cmd)
	wait := cmd.Flags().Duration("wait", 0, "wait up to this `DURATION` for the daemon to start")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		deadline := time.Now().Add(*wait)
		s, err := wire.Call[wire.Status](cmd.Context(), a.client(), wire.OpStatus, wire.None{}, nil)
		for err != nil && time.Now().Before(deadline) {
			time.Sleep(20 * time.Millisecond)
			s, err = wire.Call[wire.Status](cmd.Context(), a.client(), wire.OpStatus, wire.None{}, nil)
		}
		if err != nil {
			return err
		} else if *asJSON {
			return printJSON(s)
		}
		return printTable(statusRows(s))
	}
	return cmd
}

func statusRows(s wire.Status) [][]string {
	keys, policy := "unlocked", "valid"
	if s.Locked {
		keys = "locked; see '" + program + " unlock'"
	}
	if !s.PolicyValid {
		policy = "invalid, so every call is refused; see '" + program + " policy check'"
	}
	rows := [][]string{{"daemon", "serving, version " + s.Version}, {"mode", s.Mode}, {"store", keys}, {"policy", policy}, {"caps", s.Caps}}
	if s.Agent != "" {
		rows = append(rows, []string{"agent", s.Agent})
	}
	if l := s.Load; l != nil {
		rows = append(rows, []string{"load", fmt.Sprintf("agents %d, grants %d, runs %d, mounts %d", l.Agents, l.Grants, l.Runs, l.Mounts)})
	}
	for _, warning := range s.Warnings {
		rows = append(rows, []string{"warning", warning})
	}
	return rows
}

// setLocked tells the daemon or, if there is none, leaves word for the next.
func setLocked[Args any](ctx context.Context, ad *admin, op wire.Op, args Args) (told bool, err error) {
	if _, err = wire.Call[wire.Status](ctx, ad.daemon, op, args, nil); !errors.Is(err, wire.ErrNoDaemon) {
		return true, err
	}
	if err := ad.record("store." + string(op)); err != nil {
		return false, err
	}
	return false, ad.store.KeepLocked(op == wire.OpLock)
}

func (a *app) lockCommand() *cobra.Command {
	return &cobra.Command{
		Use: "lock", Short: "End all runs and refuse every use until unlock, also after a restart", Args: arguments(),
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withAdmin(func(ad *admin) error {
				told, err := setLocked(cmd.Context(), ad, wire.OpLock, wire.None{})
				if err == nil && told {
					fmt.Println("Locked.")
				} else if err == nil {
					fmt.Println("No daemon answered. The next one will start locked.")
				}
				return err
			})
		},
	}
}

func (a *app) unlockCommand() *cobra.Command {
	return &cobra.Command{
		Use: "unlock", Short: "Give the daemon the store's key", Args: arguments(),
		Long: "Give the daemon the store's key. A passphrase comes from a hidden prompt or\nstandard input.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			return a.withAdmin(func(ad *admin) error {
				asked := false
				key, err := ad.masterKey(func() (secret.Value, error) {
					asked = true
					return readValue("Passphrase")
				})
				if err != nil {
					return err
				}
				defer key.Wipe()
				told, err := setLocked(cmd.Context(), ad, wire.OpUnlock, wire.Unlock{Key: key.Reveal()})
				if err == nil && asked && !told {
					return wire.ErrNoDaemon
				} else if err == nil {
					fmt.Println("Unlocked.")
				}
				return err
			})
		},
	}
}
