package cli

import (
	"context"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/wire"
)

type runFlags struct {
	secrets secretFlags
	private privateFlags
	args    wire.UseSecret
	shell   wire.Shell
	stdin   bool
	json    bool
}

func (a *app) runCommand() *cobra.Command {
	f := &runFlags{}
	cmd := &cobra.Command{
		Use: "run [flags] -- COMMAND [ARG…]", Short: "Run a command with a secret, as use_secret does", Args: wantCommand,
		Long: "Run a command in a fresh sandbox with a secret, under the same policy as use_secret.\n" +
			"Output shows only where the grant has output. The exit status is the command's, or\n" +
			"125 if the call was refused or failed.",
		Example: "  " + program + " run --item npm-token --env NPM_TOKEN -- npm publish\n" +
			"  " + program + " run --file signing-key -- openssl pkey -check -in '{{mount:signing-key}}'",
		RunE: func(cmd *cobra.Command, argv []string) error { return a.run(cmd.Context(), f, argv) },
	}
	f.secrets.add(cmd)
	f.private.add(cmd)
	flags := cmd.Flags()
	flags.StringVar(&f.args.ProfileID, "profile", "", "use each granted item of `PROFILE`, in a variable named after its label")
	flags.StringArrayVar(&f.args.MountIDs, "mount", nil, "use the mount `ID` (repeats)")
	flags.StringVar(&f.args.Purpose, "purpose", "", "`TEXT` for the audit log")
	flags.StringVar(&f.args.Cwd, "cwd", "", "start in `DIR` of the workspace (default: the current directory, if it is in there)")
	flags.BoolVar(&f.stdin, "stdin", false, "read standard input to its end and pass it to the command")
	flags.Func("timeout", "kill the command after this `DURATION`, or so many seconds", func(text string) error {
		if _, err := strconv.ParseFloat(text, 64); err == nil {
			text += "s"
		}
		timeout, err := time.ParseDuration(text)
		f.args.TimeoutSeconds = new(timeout.Seconds())
		return err
	})
	flags.BoolVar(&f.args.Background, "background", false, "return once it has started, and print the result so far")
	flags.StringVar(&f.args.CallID, "call-id", "", "run at most once under this `ID`")
	flags.BoolVar(&f.json, "json", false, "print the result as JSON; the command's output goes to standard error")
	flags.StringVar(&f.shell.Agent, "agent", "", "act as the agent `NAME` (the store's owner only; audited)")
	flags.BoolVar(&f.shell.Debug, "debug", false, "show the output under any grant, values masked (the store's owner only; audited)")
	return cmd
}

func (a *app) run(ctx context.Context, f *runFlags, argv []string) error {
	args, err := f.request(argv)
	if err != nil {
		return err
	}
	client, stop, err := a.connect(f.private, false)
	if err != nil {
		return err
	}
	defer stop()
	if client.Stdout, client.Stderr = os.Stdout, os.Stderr; f.json {
		client.Stdout = os.Stderr
	}
	f.shell.Env = passedEnv(ctx, client, f.shell.Agent)
	result, err := wire.Call[wire.Run](ctx, client, wire.OpUseSecret, args, &f.shell)
	if err != nil {
		return err
	}
	for _, refused := range result.Blocked {
		say("blocked", refused)
	}
	if f.json || args.Background {
		if err := printJSON(result); err != nil {
			return err
		}
	} else if result.Hint != "" {
		say("hint", result.Hint)
	}
	if result.ExitCode == nil {
		return nil
	}
	return exitStatus(*result.ExitCode)
}

func (f *runFlags) request(argv []string) (args wire.UseSecret, err error) {
	args = f.args
	args.Command, args.Args = argv[0], argv[1:]
	args.Secret, args.Also = f.secrets.list[0], f.secrets.list[1:]
	if args.ProfileID != "" && args.ItemID != "" {
		args.Secret, args.Also = wire.Secret{}, f.secrets.list
	}
	switch {
	case args.ItemID == "" && args.ProfileID == "" && len(args.MountIDs) == 0:
		return args, errors.New("want --item, --file, --profile or --mount")
	case slices.ContainsFunc(argv, func(arg string) bool { return !utf8.ValidString(arg) }):
		return args, errors.New("an argument is not UTF-8")
	case args.Background && f.private.policy != "":
		return args, errors.New("a private daemon ends with this command, so --background cannot go with --policy")
	case args.Background && f.shell.Debug:
		return args, errors.New("--debug cannot go with --background")
	}
	// Outside the workspace, or if it is gone, the workspace is the default.
	f.shell.Dir, _ = os.Getwd()
	if f.stdin {
		f.shell.Stdin, err = io.ReadAll(io.LimitReader(os.Stdin, wire.MaxRequest))
	}
	return args, err
}

// passedEnv returns the variables that some grant passes on. The rest of the
// environment is none of the daemon's business.
func passedEnv(ctx context.Context, client *wire.Client, agent string) map[string][]byte {
	// If this is refused, so is the run, which then says why.
	live, _ := wire.Call[wire.Grants](ctx, client, wire.OpListGrants, wire.None{}, &wire.Shell{Agent: agent})
	env := map[string][]byte{}
	for _, g := range live.Grants {
		for _, name := range g.PassEnv {
			if value, ok := os.LookupEnv(name); ok {
				env[name] = []byte(value)
			}
		}
	}
	return env
}
