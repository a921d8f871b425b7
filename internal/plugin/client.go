// Package plugin is the keeper's client for upstream MCP servers, over
// Streamable HTTP or a sandbox's standard streams.
//
// It fetches the credential and lists the tools again before every call, so a
// change to either holds at once. A call is sent once; only an answer that
// proves it was not taken, 401 or the 404 of an ended session, allows one more
// try. All that an upstream says is bounded and masked before it is returned,
// and no error quotes it otherwise.
package plugin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"

	"github.com/mark3labs/mcp-go/mcp"

	"abadge-sandbox/internal/mask"
	"abadge-sandbox/internal/policy/upstream"
	"abadge-sandbox/internal/secret"
)

// setupTimeout bounds each step before a call: token, handshake and listing.
const setupTimeout = 30 * time.Second

// With any error but ErrOutcomeUnknown, the upstream did not take the call.
var (
	ErrOutcomeUnknown = errors.New("the call may have reached the plugin")
	ErrSchemaChanged  = errors.New("the tool has changed or gone since it was listed")
	ErrExited         = errors.New("its command ended")

	errClosed = errors.New("the plugin was withdrawn or changed")
)

// Host is what the keeper lends a Client.
type Host struct {
	// Transport reaches the url and the token_url, and verifies their certificates.
	Transport *http.Transport
	// SaveRefreshToken durably replaces the item's refresh token, unless it is
	// no longer the old one. It is nil for an item that cannot be written.
	SaveRefreshToken func(old, rotated secret.Value) error
	// Refreshing is held from fetching an OAuth item to saving its new refresh
	// token. Clients of one item share it: a token spent twice can end the account.
	Refreshing *sync.Mutex
	// Start runs the command in a sandbox. Its error is passed on.
	Start func(ctx context.Context) (Process, error)
}

// Process is a running stdio server. Stop must unblock both streams.
type Process struct {
	Stdin  io.WriteCloser
	Stdout io.Reader
	Stop   func()
}

// Fetch returns the item's fields as they are now, for the Client to wipe. Its
// error is passed on. It runs on another goroutine, which may outlive the call.
type Fetch func(ctx context.Context) (secret.Fields, error)

// A Client serves one plugin under one set of upstream.PluginSettings. When they change, close
// it and make another. It is safe for concurrent use.
type Client struct {
	name     string
	settings upstream.PluginSettings
	host     Host
	life     context.Context
	end      context.CancelFunc

	turn    sync.Mutex // held while the account and the session are brought up to date
	account account

	mu      sync.Mutex // guards the rest, and each session's users
	current *session
	listing listing
}

// New returns a Client that connects on first use. The settings must have passed Check.
func New(name string, s upstream.PluginSettings, host Host) *Client {
	c := &Client{name: name, settings: s, host: host}
	c.life, c.end = context.WithCancel(context.Background())
	return c
}

// Close ends the calls in flight, the session and the process.
func (c *Client) Close() {
	c.end()
	c.retire(nil)
	c.host.Transport.CloseIdleConnections()
}

// Call is one use of a tool.
type Call struct {
	Tool        string // as offered
	Fingerprint string // from the listing that the call was planned against, if any
	Arguments   json.RawMessage
	// Commit runs once, when nothing else can refuse the call. If it fails, the
	// call is not sent.
	Commit func() error
}

// Call makes the call and returns a CallToolResult, bounded and masked.
func (c *Client) Call(ctx context.Context, fetch Fetch, call Call) (Result, error) {
	var result Result
	commit := sync.OnceValue(call.Commit)
	err := c.withTools(ctx, fetch, func(ctx context.Context, l lease, offer Offer) (again bool, err error) {
		tool, ok := offer.find(call.Tool)
		if !ok || call.Fingerprint != "" && tool.Fingerprint != call.Fingerprint {
			return false, ErrSchemaChanged
		}
		if err := ctx.Err(); err != nil {
			return false, describe(err, 0)
		}
		if err := commit(); err != nil {
			return false, err
		}
		reply, err := l.request(ctx, mcp.MethodToolsCall, params{Name: tool.upstream, Arguments: call.Arguments}, tool.InputSchema)
		switch {
		case errors.Is(err, errUnauthorized), errors.Is(err, errSessionEnded):
			return true, err
		case err != nil:
			return false, fmt.Errorf("%w: %w", ErrOutcomeUnknown, err)
		}
		result, err = readResult(reply, l.masker)
		result.Fingerprint = tool.Fingerprint
		return false, err
	})
	return result, err
}

// withTools lists the tools in a session of the present account, and runs use.
// All of it happens once more if the session or token turns out to be stale,
// which use reports with again.
func (c *Client) withTools(ctx context.Context, fetch Fetch, use func(context.Context, lease, Offer) (again bool, err error)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.life, cancel)()

	attempt := func() (again bool, err error) {
		l, err := c.acquire(ctx, fetch)
		if err != nil {
			return errors.Is(err, errUnauthorized), err
		}
		defer c.release(l.session)
		offer, err := c.list(ctx, l)
		if err == nil {
			again, err = use(ctx, l, offer)
		} else {
			// A slow server may only be busy with another call. Any other failure
			// here may be of this session alone, and no call has been sent.
			again = !errors.Is(err, errTimeout) && ctx.Err() == nil
			if errors.Is(err, errTimeout) {
				c.retireIfSole(l.session)
			}
		}
		if errors.Is(err, errUnauthorized) {
			l.token.refused.Store(true)
		} else if again {
			c.retire(l.session)
		}
		return again, err
	}
	again, err := attempt()
	if again {
		_, err = attempt()
	}
	return err
}

// A lease is one call's hold on a session.
type lease struct {
	*session
	token  *token // nil for a command
	masker *mask.Masker
}

// acquire waits for prepare only as long as the caller does. The work itself
// goes on: a token exchange cannot be repeated, and a slow server still starts.
func (c *Client) acquire(ctx context.Context, fetch Fetch) (lease, error) {
	type outcome struct {
		lease
		err error
	}
	done := make(chan outcome)
	go func() {
		l, err := c.prepare(ctx, fetch)
		select {
		case done <- outcome{l, err}:
		case <-ctx.Done():
			if err == nil {
				c.release(l.session)
			}
		}
	}()
	select {
	case o := <-done:
		return o.lease, o.err
	case <-ctx.Done():
		return lease{}, describe(ctx.Err(), 0)
	}
}

func (c *Client) prepare(ctx context.Context, fetch Fetch) (lease, error) {
	c.turn.Lock()
	defer c.turn.Unlock()
	err := c.authenticate(ctx, fetch)
	if err != nil {
		return lease{}, err
	}
	l := lease{token: c.account.token, masker: c.account.masker}

	c.mu.Lock()
	if l.session = c.current; l.session != nil {
		l.users++
	}
	c.mu.Unlock()
	if l.session != nil {
		return l, nil
	}

	if l.session, err = c.connect(l.token); err != nil {
		return lease{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		go l.close()
		return lease{}, errClosed
	}
	c.current, l.users = l.session, 1
	return l, nil
}

func (c *Client) release(s *session) {
	c.mu.Lock()
	s.users--
	last := s.users == 0 && s != c.current
	c.mu.Unlock()
	if last {
		s.close()
	}
}

// retire keeps new calls from the current session, if that is s or s is nil.
// The session is closed once the calls in it have ended.
func (c *Client) retire(s *session) {
	c.mu.Lock()
	old := c.current
	if old == nil || s != nil && s != old {
		c.mu.Unlock()
		return
	}
	c.current = nil
	old.users++
	c.mu.Unlock()
	c.release(old)
}

func (c *Client) retireIfSole(s *session) {
	c.mu.Lock()
	sole := s.users == 1
	c.mu.Unlock()
	if sole {
		c.retire(s)
	}
}
