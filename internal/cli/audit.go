package cli

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/safetext"
	"abadge-sandbox/internal/wire"
)

type eachRow = func(id int64, line []byte) error

// errStop ends a scan early.
var errStop = errors.New("stop")

type auditFlags struct {
	agent, item, grant, event, result, run string
	since                                  string
	file                                   string
	limit                                  int
	follow, json                           bool
}

func (a *app) auditCommand() *cobra.Command {
	f := &auditFlags{}
	cmd := &cobra.Command{
		Use: "audit", Short: "Read the audit log, oldest first", Args: arguments(),
		RunE: func(*cobra.Command, []string) error { return a.showAudit(f) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.agent, "agent", "", "only rows of the agent `NAME`")
	flags.StringVar(&f.item, "item", "", "only rows about the item `REF`")
	flags.StringVar(&f.grant, "grant", "", "only rows under the grant `NAME`")
	flags.StringVar(&f.event, "event", "", "only events that start with `TEXT`, such as access or policy")
	flags.StringVar(&f.result, "result", "", "only rows with this `RESULT`: allowed, denied, expired or revoked")
	flags.StringVar(&f.run, "run", "", "only rows of the run `ID`")
	flags.Func("since", "only rows from this `TIME` on: a duration such as 2h, a date, or RFC 3339", f.setSince)
	flags.IntVarP(&f.limit, "limit", "n", 0, "only the last `N` rows")
	flags.BoolVarP(&f.follow, "follow", "f", false, "go on to show new rows")
	flags.BoolVar(&f.json, "json", false, "print each row as a line of JSON, as it is stored")
	cmd.PersistentFlags().StringVar(&f.file, "file", "", "read `FILE`, from --audit or --json, in place of the store's log")

	verify := &cobra.Command{
		Use: "verify", Short: "Check the log's hash chain, and print its head", Args: arguments(),
		Long: "Check the log's hash chain, and print its head. Keep the head on another machine:\n" +
			"only --head can show that the tail was cut, or the whole log rewritten.",
	}
	var v audit.Verifier
	verify.Flags().Func("head", "an `ID:HASH` printed earlier, which the log must still hold", func(text string) (err error) {
		v.Saved, err = audit.ParseHead(text)
		return err
	})
	verify.RunE = func(*cobra.Command, []string) (err error) {
		if f.file != "" {
			err = scanFile(f.file, v.Add)
		} else {
			err = a.withAdmin(func(ad *admin) error { return ad.log.Scan(0, v.Add) })
		}
		if err = cmp.Or(err, v.Finish()); err == nil {
			fmt.Printf("The chain of %d rows is whole.\nhead %s\n", v.Rows, v.Head)
		}
		return err
	}
	cmd.AddCommand(verify)
	return cmd
}

func scanFile(path string, each eachRow) error {
	f, err := openInput(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return audit.ScanFile(path, f, each)
}

func (f *auditFlags) setSince(text string) error {
	ago, err := time.ParseDuration(text)
	t := time.Now().Add(-ago)
	for _, layout := range []string{time.RFC3339, time.DateOnly} {
		if err != nil {
			t, err = time.Parse(layout, text)
		}
	}
	if f.since = wire.Timestamp(t); err != nil {
		return errors.New("want a duration, a date or an RFC 3339 time")
	}
	return nil
}

// match returns the row in line if the filters let it through. They all let a
// damaged row through: it could be the one that is looked for.
func (f *auditFlags) match(id int64, line []byte) (audit.Row, bool) {
	r, err := audit.ParseRow(line)
	if err != nil {
		return audit.Row{ID: id, Event: "(damaged)"}, true
	}
	is := func(want string, have ...string) bool { return want == "" || slices.Contains(have, want) }
	return r, is(f.agent, r.Agent) && is(f.item, r.ItemID, r.Item, "default/"+r.Item) && is(f.grant, r.Meta.Grant) &&
		is(f.result, r.Result) && is(f.run, r.Meta.RunID) && strings.HasPrefix(r.Event, f.event) && r.Time >= f.since
}

func (a *app) showAudit(f *auditFlags) error {
	if !slices.Contains([]string{"", audit.Allowed, audit.Denied, audit.Expired, audit.Revoked}, f.result) {
		return errors.New("--result: want allowed, denied, expired or revoked")
	} else if f.file != "" && (f.follow || f.limit > 0) {
		return errors.New("--follow and --limit do not go with --file")
	}
	out := bufio.NewWriter(os.Stdout)
	show := func(id int64, line []byte) (err error) {
		if r, ok := f.match(id, line); ok && f.json && r.Hash != "" {
			_, err = fmt.Fprintf(out, "%s\n", safetext.JSON(line))
		} else if ok && !f.json {
			_, err = fmt.Fprintln(out, describeRow(r))
		} else if ok {
			say("warning", fmt.Sprintf("row %d is damaged", id))
		}
		return err
	}
	if f.file != "" {
		return errors.Join(scanFile(f.file, show), out.Flush())
	}
	return a.withAdmin(func(ad *admin) error {
		after, err := f.start(ad.log)
		for err == nil {
			before := after
			if after, err = showBatch(ad.log, after, show); err != nil || after != before {
				continue
			}
			if err = out.Flush(); !f.follow {
				break
			}
			time.Sleep(200 * time.Millisecond)
		}
		return err
	})
}

// start returns the id after which the last --limit matching rows lie.
func (f *auditFlags) start(log *audit.Log) (after int64, err error) {
	if f.limit <= 0 {
		return 0, nil
	}
	left := f.limit
	err = log.ScanBack(func(id int64, line []byte) error {
		if _, ok := f.match(id, line); ok {
			if left--; left == 0 {
				after = id - 1
				return errStop
			}
		}
		return nil
	})
	if errors.Is(err, errStop) {
		err = nil
	}
	return after, err
}

// showBatch reads some rows and only then shows them. A read that stayed open
// behind a pager would keep the daemon's journal file from ever being reused.
func showBatch(log *audit.Log, after int64, show eachRow) (last int64, err error) {
	var ids []int64
	var lines [][]byte
	err = log.Scan(after, func(id int64, line []byte) error {
		if ids, lines = append(ids, id), append(lines, line); len(ids) == 1000 {
			return errStop
		}
		return nil
	})
	if errors.Is(err, errStop) {
		err = nil
	}
	for i := 0; err == nil && i < len(ids); i++ {
		after, err = ids[i], show(ids[i], lines[i])
	}
	return after, err
}

func describeRow(r audit.Row) string {
	parts := []string{fmt.Sprintf("%6d %s %-10s %-17s %-7s", r.ID, r.Time, cmp.Or(r.Agent, "-"), r.Event, r.Result)}
	exit := ""
	if r.Meta.ExitCode != nil {
		exit = strconv.Itoa(*r.Meta.ExitCode)
	}
	for _, pair := range [][2]string{
		{"item", cmp.Or(r.Item, r.ItemID)}, {"plugin", r.Meta.Plugin}, {"grant", r.Meta.Grant}, {"run", r.Meta.RunID}, {"mount", r.Meta.MountID},
		{"status", string(r.Meta.Status)}, {"exit", exit}, {"code", string(r.Meta.Code)},
		{"host", r.Meta.Host}, {"action", r.Meta.Action}, {"reason", r.Meta.Reason},
		{"purpose", r.Purpose}, {"detail", r.Detail},
	} {
		if pair[1] != "" {
			parts = append(parts, pair[0]+"="+safetext.Words(pair[1:]))
		}
	}
	if len(r.Meta.Argv) > 0 {
		parts = append(parts, "--", safetext.Words(r.Meta.Argv))
	}
	return safetext.Line(strings.TrimSpace(strings.Join(parts, " ")))
}
