package keeper

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"abadge-sandbox/internal/audit"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/wire"
)

// A connection that says nothing, or hears nothing, is dropped after this long.
const patience = 10 * time.Second

// A call is one request on its way through the keeper.
type call struct {
	ctx    context.Context // ends when the caller hangs up
	uid    int
	shell  *wire.Shell
	noWait bool
	server *serverStreams // set if the run is a plugin's command
	policy *policy.Policy
	agent  *policy.Agent
	// row is what has been learnt of the call, for the record if it is refused.
	row audit.Row

	share          *share
	releaseRequest func() // lets the account send another large request
	conn           *net.UnixConn
	sending        sync.Mutex
}

func (c *call) send(reply wire.Reply) error {
	c.sending.Lock()
	defer c.sending.Unlock()
	encoder := json.NewEncoder(c.conn)
	encoder.SetEscapeHTML(false)
	return encoder.Encode(reply)
}

// An operation decodes its arguments and encodes its result.
type operation struct {
	do  func(*Keeper, *call, json.RawMessage) (json.RawMessage, error)
	who audience
}

type audience int

const (
	agents audience = iota
	// agentsAlways is for what only winds work down or asks how it went, which
	// an invalid policy should not prevent.
	agentsAlways
	owner
	anyone
)

func op[Args, Result any](who audience, do func(*Keeper, *call, Args) (Result, error)) operation {
	return operation{who: who, do: func(k *Keeper, c *call, raw json.RawMessage) (json.RawMessage, error) {
		args, err := decode[Args](c, raw)
		if err != nil {
			return nil, err
		}
		result, err := do(k, c, args)
		if err != nil {
			return nil, err
		}
		return json.Marshal(result)
	}}
}

var operations = map[wire.Op]operation{
	wire.OpListItems:       op(agents, (*Keeper).listItems),
	wire.OpListGrants:      op(agents, (*Keeper).listGrants),
	wire.OpUseSecret:       op(agents, (*Keeper).useSecret),
	wire.OpMountSecret:     op(agents, (*Keeper).mountSecret),
	wire.OpGetAudit:        op(agents, (*Keeper).getAudit),
	wire.OpReadOutput:      op(agents, (*Keeper).readOutput),
	wire.OpCallPlugin:      op(agents, (*Keeper).callPlugin),
	wire.OpReleaseMount:    op(agentsAlways, (*Keeper).releaseMount),
	wire.OpGetRun:          op(agentsAlways, (*Keeper).getRun),
	wire.OpCancelRun:       op(agentsAlways, (*Keeper).cancelRun),
	wire.OpLock:            op(owner, (*Keeper).lock),
	wire.OpUnlock:          op(owner, (*Keeper).unlock),
	wire.OpListPluginTools: op(anyone, (*Keeper).listPluginTools),
	wire.OpStatus:          op(anyone, (*Keeper).getStatus),
}

func (k *Keeper) accept(listener *net.UnixListener) {
	for {
		conn, err := listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			k.log.Error("cannot accept a connection", "error", err)
			time.Sleep(100 * time.Millisecond)
			continue
		}
		k.busy.Go(func() { k.serve(conn) })
	}
}

func (k *Keeper) serve(conn *net.UnixConn) {
	defer conn.Close()
	uid, err := peerUID(conn)
	if err != nil {
		return
	}
	ctx, hangUp := context.WithCancel(k.ctx)
	defer hangUp()
	c := &call{ctx: ctx, uid: uid, conn: conn, row: audit.Row{Surface: audit.MCP, Event: "request"}}
	var reply wire.Reply
	if reply.Result, err = k.handle(c, hangUp); err != nil {
		reply.Error = k.public(err)
		// Not by ctx.Err: a caller could then hide its refusals by hanging up at once.
		if !errors.Is(err, context.Canceled) && reply.Error.Code != wire.OutcomeUnknown {
			k.deny(c, reply.Error)
		}
	}
	// The outcome is on record, so a caller that is gone can ask again.
	_ = conn.SetWriteDeadline(time.Now().Add(patience))
	_ = c.send(reply)
}

func (k *Keeper) handle(c *call, hangUp func()) (json.RawMessage, error) {
	// Here it only matters who the caller is, to bound what it may send.
	_ = k.identify(c)
	stranger := c.agent == nil && !k.isOwner(c.uid)
	share, err := k.enter(c.uid, stranger)
	if err != nil {
		return nil, err
	}
	defer func() { <-share.connections }()
	c.share = share
	request, release, err := c.read(stranger)
	c.releaseRequest = sync.OnceFunc(release)
	defer c.releaseRequest()
	if err != nil {
		return nil, err
	}
	go func() {
		// Nothing follows a request, so any result means that the caller is done.
		_, _ = c.conn.Read(make([]byte, 1))
		hangUp()
	}()
	o, known := operations[request.Op]
	if !known {
		return nil, wire.Invalid("the daemon has no such operation").WithHint("restart the daemon if it is older than this program")
	}
	c.row.Event, c.noWait = "call."+string(request.Op), request.NoWait
	if c.shell = request.Shell; c.shell != nil {
		c.row.Surface = audit.Shell
	}
	ownersOnly := o.who == owner || c.shell != nil && (c.shell.Agent != "" || c.shell.Debug)
	if ownersOnly && !k.isOwner(c.uid) {
		return nil, wire.Refuse(wire.Unauthorized, "only the store's owner may do that").WithHint("ask the operator")
	}
	if o.who == agents || o.who == agentsAlways {
		// Once more, since the caller may have taken its time over the request.
		if policyErr := k.identify(c); c.agent == nil {
			return nil, c.unauthorized()
		} else if policyErr != nil && o.who == agents {
			return nil, policyErr
		}
	}
	return o.do(k, c, request.Args)
}

// identify finds the caller's agent, if any, in the policy as it is now. While
// that is invalid it goes by the last valid one, and returns the refusal.
func (k *Keeper) identify(c *call) error {
	p, err := k.livePolicy()
	if c.policy, c.agent = p, p.AgentOf(c.uid); c.shell != nil && c.shell.Agent != "" {
		c.agent = p.Agents[c.shell.Agent]
	}
	if c.agent != nil {
		c.row.Agent = c.agent.Name
	}
	if err != nil {
		return wire.Refuse(wire.PolicyInvalid, "the policy is invalid, so every call is refused").
			WithHint("ask the operator to run 'abadge-sandbox policy check'")
	}
	return nil
}

func (c *call) unauthorized() error {
	if c.shell != nil && c.shell.Agent != "" {
		return wire.Refuse(wire.Unauthorized, "the policy has no agent of that name").WithHint("see 'abadge-sandbox policy check'")
	}
	return wire.Refuse(wire.Unauthorized, "the policy has no agent for this account (uid %d)", c.uid).
		WithHint("run the client as an agent's account, or ask the operator to add an [agent] table for this one")
}

func (k *Keeper) isOwner(uid int) bool {
	if k.singleUser() {
		return uid == k.setup.Only.UID
	}
	return uid == 0 || uid == k.setup.Keeper.UID
}

func peerUID(conn *net.UnixConn) (int, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return 0, err
	}
	var cred *unix.Ucred
	var credErr error
	err = raw.Control(func(fd uintptr) { cred, credErr = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	if err = errors.Join(err, credErr); err != nil {
		return 0, err
	}
	return int(cred.Uid), nil
}
