package keeper

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/ns"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

// What is kept for read_output. Past an agent's bounds its oldest output goes.
const (
	maxKeptRuns   = 256
	maxKeptBytes  = 64 << 20
	defaultLimit  = 16 << 10
	maxReadLimit  = 256 << 10
	drainBuffer   = 32 << 10
	maxPipeBuffer = 1 << 20
)

// output is where a run's two streams go. Unless a grant or --debug says
// otherwise, that is a counter alone.
type output struct {
	granted  bool // read_output may show it
	debug    bool
	toShell  bool  // the run command prints it
	afterEnd bool  // a real value is in the sandbox, so nothing shows before it is all checked
	live     *call // who gets it as it comes, if anyone
	withheld bool  // set before the run is done
	masker   *mask.Masker
	server   *serverStreams // has stdin and stdout, if set
	streams  [2]*stream
}

type stream struct {
	counter
	kept   *capture     // may be nil
	masked *mask.Writer // may be nil
}

func newOutput(c *call, a *admission, background bool) *output {
	o := &output{server: c.server, granted: a.Output, debug: c.shell != nil && c.shell.Debug, afterEnd: a.Level != policy.Brokered}
	shown := o.granted || o.debug
	o.toShell = shown && c.shell != nil && !background
	if shown && o.afterEnd {
		o.masker = mask.New(a.exposed()...)
	} else if o.toShell {
		o.live = c
	}
	for i := range o.streams {
		s := &stream{}
		if o.streams[i] = s; shown {
			s.kept = &capture{}
		}
		if o.masker != nil {
			s.masked = o.masker.Writer(s.kept)
		}
	}
	return o
}

// drain feeds stdin and empties both pipes. Call wait once the command is dead.
func (o *output) drain(ctx context.Context, streams *ns.Streams, stdin []byte) (wait func()) {
	var copying sync.WaitGroup
	pipes := []*os.File{streams.Stdout, streams.Stderr}
	for i, pipe := range pipes {
		copying.Go(func() { drainPipe(pipe, func(p []byte) { o.take(i, p) }) })
	}
	if streams.Stdin != nil {
		go func() {
			if o.server != nil {
				o.server.feed(streams.Stdin)
			}
			// A command need not read all of its input.
			_, _ = streams.Stdin.Write(stdin)
			streams.Stdin.Close()
		}()
	}
	// A caller that stops reading holds the command up, as a pipe would, but not its end.
	unblock := context.AfterFunc(ctx, func() {
		if o.live != nil {
			_ = o.live.conn.SetWriteDeadline(time.Now().Add(100 * time.Millisecond))
		}
	})
	return func() {
		defer unblock()
		streams.Stdin.Close()
		for _, pipe := range pipes {
			_ = pipe.SetReadDeadline(time.Now())
		}
		copying.Wait()
	}
}

// drainPipe reads to the end or, after the pipe's deadline, what it holds then.
// The end may never come: a command can pass its end of the pipe out through a
// socket in a writable workspace.
func drainPipe(pipe *os.File, take func([]byte)) {
	defer pipe.Close()
	buffer := make([]byte, drainBuffer)
	defer clear(buffer)
	var err error
	for n := 0; err == nil; {
		n, err = pipe.Read(buffer)
		take(buffer[:n])
	}
	for left := maxPipeBuffer; errors.Is(err, os.ErrDeadlineExceeded) && left > 0; {
		n, readErr := unix.Read(int(pipe.Fd()), buffer)
		if readErr != nil || n == 0 {
			return
		}
		take(buffer[:n])
		left -= n
	}
}

func (o *output) take(i int, p []byte) {
	if len(p) == 0 {
		return
	}
	s := o.streams[i]
	if s.count(p); i == 0 && o.server != nil {
		_, _ = o.server.stdout.Write(p) // it fails only once the run is being stopped
		return
	}
	// Neither writer can fail, and a caller that is gone cancels the run.
	if s.masked != nil {
		_, _ = s.masked.Write(p)
	} else if s.kept != nil {
		_, _ = s.kept.Write(p)
	}
	if o.live != nil {
		_ = o.live.sendOutput(i, p)
	}
}

func (c *call) sendOutput(i int, p []byte) error {
	if i == 0 {
		return c.send(wire.Reply{Stdout: p})
	}
	return c.send(wire.Reply{Stderr: p})
}

// finish puts the counts into outcome, and decides whether the text may show.
func (o *output) finish(outcome *wire.Run, exit ns.Exit) {
	outcome.OutputLineCount = wire.LineCount{Stdout: o.streams[0].lines(), Stderr: o.streams[1].lines()}
	outcome.Truncated = o.streams[0].truncated() || o.streams[1].truncated()
	if o.masker == nil {
		return
	}
	defer o.masker.Wipe()
	// A command that was cut off may have written most of a value.
	whole := outcome.Status == wire.Exited && exit.Code != 128+9
	for _, s := range o.streams {
		if whole {
			_ = s.masked.Close()
		}
		o.withheld = o.withheld || s.masked.Found() && o.granted
	}
	if !o.debug && (o.withheld || !whole) {
		o.drop()
	}
}

// replay gives the run command the output that it could not have as it came.
func (o *output) replay(c *call, result *wire.Run) {
	if c.shell == nil || !o.afterEnd || result.Status == wire.Revoked {
		return
	}
	defer context.AfterFunc(c.ctx, func() { _ = c.conn.SetWriteDeadline(time.Now()) })()
	for i, s := range o.streams {
		for offset, more := int64(0), s.kept != nil; more; {
			var text []byte
			if text, offset, more = s.kept.read(offset, maxReadLimit); len(text) > 0 && c.sendOutput(i, text) != nil {
				return
			}
		}
	}
	if o.debug {
		o.drop()
	}
}

func (o *output) drop() {
	for _, s := range o.streams {
		s.kept.drop()
	}
}

func (o *output) size() int { return o.streams[0].kept.size() + o.streams[1].kept.size() }

// trimOutput holds an agent's kept output to its bounds.
func (k *Keeper) trimOutput(agent string) {
	k.mu.Lock()
	var ended []*run
	for _, r := range k.runs {
		if r.agent == agent && r.isDone() {
			ended = append(ended, r)
		}
	}
	k.mu.Unlock()
	slices.SortFunc(ended, func(a, b *run) int { return b.ended.Compare(a.ended) })
	total := 0
	for i, r := range ended {
		if total += r.output.size(); i >= maxKeptRuns || total > maxKeptBytes {
			k.forget(r)
		}
	}
}

func (r *run) isDone() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

func (k *Keeper) readOutput(c *call, args wire.ReadOutput) (wire.Output, error) {
	c.row.Event, c.row.Meta.RunID = "output.read", audit.Clip(args.RunID, recordedText)
	i := slices.Index([]string{"stdout", "stderr"}, cmp.Or(args.Stream, "stdout"))
	limit := *cmp.Or(args.Limit, new(defaultLimit))
	switch {
	case args.RunID == "":
		return wire.Output{}, wire.Invalid("runId is required")
	case i < 0:
		return wire.Output{}, wire.Invalid(`stream: want "stdout" or "stderr"`)
	case args.Offset < 0 || limit < 1:
		return wire.Output{}, wire.Invalid("want an offset of 0 or more, and a limit of 1 or more")
	}
	r, err := k.readable(c, args.RunID)
	if err != nil {
		return wire.Output{}, err
	}
	if err := k.chore(c); err != nil {
		return wire.Output{}, err
	}
	running := !r.isDone()
	text, next, more := r.output.streams[i].kept.read(args.Offset, min(limit, maxReadLimit))
	row := r.row
	row.Surface, row.Event = c.row.Surface, c.row.Event
	row.Meta.Reason = fmt.Sprintf("%s from %d to %d", cmp.Or(args.Stream, "stdout"), args.Offset, next)
	if err := k.record(row); err != nil {
		return wire.Output{}, err
	}
	result := wire.Output{Text: string(text)}
	if more || running {
		result.NextOffset = &next
	}
	return result, nil
}

// readable returns the caller's run if its output may be read now.
func (k *Keeper) readable(c *call, runID string) (*run, error) {
	r := k.liveRun(c, runID)
	if r == nil {
		if _, err := k.pastRun(audit.Call{Agent: c.agent.Name, RunID: runID}); err != nil {
			return nil, err
		}
	}
	deny := func(why string) *wire.Error { return wire.Refuse(wire.PermissionDenied, "%s", why) }
	switch {
	case r == nil || !r.output.granted || k.newReview().lapsed(r.holds) != "":
		return nil, deny("no output is kept for that run").
			WithHint("output is kept for 5 minutes, and only while every grant of the run has output; see list_grants")
	case r.output.afterEnd && !r.isDone():
		return nil, wire.Refuse(wire.Conflict, "a pinned command's output is shown after it exits").WithHint("wait for it with get_run")
	case r.output.afterEnd && (r.output.withheld || r.output.debug || r.output.streams[0].kept.dropped()):
		return nil, deny("the output is withheld: it held the secret, or the command was cut off").WithHint("the exit code and line counts are all there is")
	}
	return r, nil
}
