package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/doctor"
	"abadge-sandbox/internal/home"
	"abadge-sandbox/internal/safetext"
)

func (a *app) doctorCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "doctor", Short: "Check that this host keeps the promises; exit 1 if not", Args: arguments(),
		Long: "Start a sandbox, then check the daemon, the files, each agent's account and sudo\n" +
			"rights, and the grants. Each warning and failure comes with its cure. It changes\n" +
			"nothing, and exits 1 on a failure. Run it as whoever runs the daemon.",
	}
	asJSON := jsonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		l, err := a.layout()
		if err != nil {
			return err
		}
		client := a.client()
		if l != home.System && !missing(l.State) {
			// The daemon of this store, also on a host that has a system daemon.
			client.Sockets = slices.DeleteFunc(client.Sockets, func(s string) bool { return s == home.System.Socket })
		}
		findings := doctor.Examine(cmd.Context(), l, client)
		if *asJSON {
			err = printJSON(struct {
				OK       bool             `json:"ok"`
				Findings []doctor.Finding `json:"findings"`
			}{!doctor.Failed(findings), findings})
		} else {
			printFindings(findings)
		}
		if err == nil && doctor.Failed(findings) {
			return exitStatus(1)
		}
		return err
	}
	return cmd
}

func printFindings(findings []doctor.Finding) {
	count := map[doctor.Status]int{}
	for _, f := range findings {
		count[f.Status]++
		fmt.Printf("%-4s  %s\n", f.Status, safetext.Line(strings.TrimSpace(f.Check+" "+f.Subject)+": "+f.Detail))
		if f.Cure != "" {
			fmt.Printf("      cure: %s\n", safetext.Line(f.Cure))
		}
	}
	fmt.Printf("\nok %d, warnings %d, failures %d\n", count[doctor.OK], count[doctor.Warn], count[doctor.Fail])
}
