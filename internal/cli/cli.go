// Package cli is the command line: flags, prompts, tables and error messages.
package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/safetext"
	"abadge-sandbox/internal/store"
	"abadge-sandbox/internal/version"
	"abadge-sandbox/internal/wire"
)

const program = "abadge-sandbox"

// app holds the flags that every command has.
type app struct{ home string }

func (a *app) layout() (home.Layout, error) { return home.Find(a.home) }

// Root returns the command tree.
func Root() *cobra.Command {
	a := &app{}
	root := &cobra.Command{
		Use:           program,
		Short:         "Let an AI agent use secrets without being able to read them",
		Version:       version.Version,
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.PersistentFlags().StringVar(&a.home, "home", os.Getenv("ABADGE_SANDBOX_HOME"),
		"keep policy, state and socket in `DIR` (or set ABADGE_SANDBOX_HOME)")
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return withHint(err, "see '%s --help'", cmd.CommandPath())
	})
	root.AddCommand(
		a.initCommand(), a.itemCommand(), a.profileCommand(), a.importCommand(), a.grantCommand(), a.policyCommand(),
		a.daemonCommand(), a.statusCommand(), a.lockCommand(), a.unlockCommand(),
		a.doctorCommand(), a.hostCommand(), a.backupCommand(), a.restoreCommand(), a.rekeyCommand(),
		a.mcpCommand(), a.runCommand(), a.auditCommand(), versionCommand(), privateDaemonCommand(),
	)
	return root
}

// Main runs the command line and returns the exit status.
func Main() int {
	cmd, err := Root().ExecuteC()
	if code, ok := errors.AsType[exitStatus](err); ok {
		return int(code)
	} else if err == nil {
		return 0
	}
	report(err)
	if cmd.Name() == "run" {
		// Out of the way of the statuses that commands use, as with env and timeout.
		return 125
	}
	return 1
}

// exitStatus ends the program with nothing more to say.
type exitStatus int

func (e exitStatus) Error() string { return fmt.Sprint("exit status ", int(e)) }

type hinted struct {
	error
	hint string
}

func (h hinted) Unwrap() error { return h.error }

func withHint(err error, format string, args ...any) error {
	return hinted{err, fmt.Sprintf(format, args...)}
}

// say writes one line to standard error.
func say(kind, text string) {
	fmt.Fprintf(os.Stderr, "%s: %s: %s\n", program, kind, safetext.Line(text))
}

func report(err error) {
	if problems, ok := errors.AsType[policy.Problems](err); ok {
		for _, p := range problems {
			say("error", p.String())
		}
		return
	}
	message, hint := err.Error(), ""
	if h, ok := errors.AsType[hinted](err); ok {
		hint = h.hint
	} else if refusal, ok := errors.AsType[*wire.Error](err); ok && refusal.Code != "" {
		message, hint = fmt.Sprintf("%s (%s)", refusal.Message, refusal.Code), refusal.Hint
	} else if failure, ok := errors.AsType[*ns.Error](err); ok {
		if message, hint, _ = strings.Cut(failure.Public, "; "); failure.Detail != "" {
			message += ": " + failure.Detail
		}
	} else if errors.Is(err, store.ErrNoStore) {
		hint = "run '" + program + " init' first, or pass --home"
	}
	// Cobra puts its suggestions on lines of their own.
	say("error", strings.Join(strings.Fields(message), " "))
	if hint != "" {
		say("hint", hint)
	}
}

// arguments checks a command's arguments against their names. It never repeats
// one, since a value given in the wrong place would land in logs.
func arguments(names ...string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < len(names):
			return withHint(fmt.Errorf("want %s", strings.Join(names, " ")), "see '%s --help'", cmd.CommandPath())
		case len(args) > len(names):
			return withHint(errors.New("too many arguments"), "see '%s --help'; a secret's value is never an argument", cmd.CommandPath())
		}
		return nil
	}
}

// group makes a command that only holds others.
func group(name, short string, commands ...*cobra.Command) *cobra.Command {
	cmd := &cobra.Command{Use: name, Short: short, RunE: func(cmd *cobra.Command, args []string) error {
		if len(args) > 0 {
			return withHint(errors.New("unknown command"), "see '%s --help'", cmd.CommandPath())
		}
		return cmd.Help()
	}}
	cmd.AddCommand(commands...)
	return cmd
}

func jsonFlag(cmd *cobra.Command) *bool { return cmd.Flags().Bool("json", false, "print JSON") }

func printJSON[T any](v T) error {
	data, err := json.MarshalIndent(v, "", "  ")
	if err == nil {
		_, err = fmt.Printf("%s\n", safetext.JSON(data))
	}
	return err
}

func printTable(rows [][]string) error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i := range row {
			row[i] = safetext.Line(row[i])
		}
		fmt.Fprintln(w, strings.Join(row, "\t"))
	}
	return w.Flush()
}

func versionCommand() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the version", Args: arguments(),
		Run: func(*cobra.Command, []string) {
			fmt.Printf("%s %s (%s, %s)\n", program, version.Version, runtime.Version(), runtime.GOARCH)
		},
	}
}
