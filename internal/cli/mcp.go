package cli

import (
	"os"
	"path/filepath"
	"runtime"
	"runtime/debug"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/mcp"
)

func (a *app) mcpCommand() *cobra.Command {
	var private privateFlags
	cmd := &cobra.Command{
		Use: "mcp", Short: "Serve MCP on standard input and output", Args: arguments(),
		Long: "Serve MCP on standard input and output. An MCP client starts this, as the agent's\naccount; see 'mcp config'.",
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, stop, err := a.connect(private, true)
			if err != nil {
				return err
			}
			defer stop()
			// The front only relays, and waking a second processor takes longer than that.
			runtime.GOMAXPROCS(1)
			// On that one processor, a collection would come before the first reply.
			debug.SetGCPercent(400)
			return mcp.Serve(cmd.Context(), client, os.Stdin, os.Stdout)
		},
	}
	config := &cobra.Command{
		Use: "config", Short: "Print the snippet for an MCP client's settings", Args: arguments(),
		RunE: func(*cobra.Command, []string) error { return a.printClientConfig(private) },
	}
	private.add(cmd)
	private.add(config)
	cmd.AddCommand(config)
	return cmd
}

func (a *app) printClientConfig(private privateFlags) error {
	type server struct {
		Command string   `json:"command"`
		Args    []string `json:"args"`
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	s := server{self, []string{"mcp"}}
	for _, flag := range [][2]string{{"--home", a.home}, {"--policy", private.policy}, {"--audit", private.audit}} {
		if flag[1] == "" {
			continue
		}
		// The client will start it in a directory of its own choosing.
		path, err := filepath.Abs(flag[1])
		if err != nil {
			return err
		}
		s.Args = append(s.Args, flag[0], path)
	}
	return printJSON(map[string]map[string]server{"mcpServers": {program: s}})
}
