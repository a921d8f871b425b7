package keeper

import (
	"context"
	"io"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/item"
	"abadge-sandbox/internal/plugin"
	"abadge-sandbox/internal/secret"
	"abadge-sandbox/internal/wire"
)

// serverStreams are a run's ends of the pipes to a plugin's client.
type serverStreams struct {
	stdin  *io.PipeReader
	stdout *io.PipeWriter
}

// startServer runs a plugin's command. It passes the gate like any run, but has
// no time limit, and takes none of the agent's slots or the grant's rate and
// uses: its calls are what is counted. Its standard error is kept as usual.
func (k *Keeper) startServer(ctx context.Context, l *livePlugin) (plugin.Process, error) {
	stdinReader, stdin := io.Pipe()
	stdout, stdoutWriter := io.Pipe()
	c, command := l.ownCall(ctx), l.policy.Command
	c.server, c.row.Meta.Argv = &serverStreams{stdinReader, stdoutWriter}, command
	args := wire.UseSecret{
		Command: command[0], Args: command[1:], Secret: wire.Secret{ItemID: l.item.String(), Grant: l.policy.Grant},
	}
	c.row.Purpose = "the server of the plugin " + l.policy.Name
	r, err := k.start(c, args, audit.Call{Agent: c.row.Agent})
	if err != nil {
		return plugin.Process{}, k.public(err)
	}
	l.server.Store(r)
	// The streams end after the run, so whoever sees them end finds its outcome.
	context.AfterFunc(r.ctx, func() {
		<-r.done
		stdinReader.Close()
		stdoutWriter.Close()
	})
	return plugin.Process{Stdin: stdin, Stdout: stdout, Stop: func() {
		r.stop(wire.Cancelled)
		stdin.Close()
		stdout.Close()
	}}, nil
}

// feed copies the client's requests to the command. It goes on to the end even
// if the command does not, or a write of the client's could wait for ever.
func (s *serverStreams) feed(stdin io.Writer) {
	_, _ = io.Copy(stdin, s.stdin)
	_, _ = io.Copy(io.Discard, s.stdin)
}

// withClientCert adds a certificate's fields to a command's credential, so that
// a new certificate restarts the command as a new value does.
func (k *Keeper) withClientCert(c *call, ref item.Ref, fields secret.Fields) (secret.Fields, error) {
	p, _ := k.livePolicy()
	f, err := k.lookUp(p, ref)
	var cert secret.Fields
	if err == nil {
		cert, err = k.fetch(c, f)
	}
	if err != nil {
		fields.Wipe()
		return nil, k.public(err)
	}
	for name, value := range cert {
		fields["client_cert/"+name] = value
	}
	return fields, nil
}
