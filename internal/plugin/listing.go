package plugin

import (
	"context"
	"errors"
	"time"
)

// How long a listing is waited for, counted from its start. It goes on after
// that, and whoever asks later gets its result.
const (
	firstWait = 1500 * time.Millisecond // a process may have to start
	laterWait = 250 * time.Millisecond

	// retryPause is the time between listings of a failed plugin that nobody asks for.
	retryPause = 30 * time.Second
)

// ErrStarting reports a plugin whose first listing is still under way.
var ErrStarting = errors.New("it has not answered yet")

// listing is the latest answer to tools/list, and the request under way for the next.
type listing struct {
	offer Offer
	err   error

	running  chan struct{} // nil if none; closed when it ends
	deadline time.Time     // when to stop waiting for it; zero before the first
}

// Offer lists the plugin's tools. If the upstream is slow, it returns the
// previous answer instead, so that one plugin cannot hold up a client's list.
func (c *Client) Offer(fetch Fetch) (Offer, error) {
	c.mu.Lock()
	c.startListing(fetch)
	running, deadline := c.listing.running, c.listing.deadline
	c.mu.Unlock()
	select {
	case <-running:
	case <-time.After(time.Until(deadline)):
	}
	return c.LastOffer(fetch)
}

// LastOffer returns the previous answer without waiting. It starts a listing
// only if there has been none, or the last one failed a while ago.
func (c *Client) LastOffer(fetch Fetch) (Offer, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	l := &c.listing
	if l.deadline.IsZero() || l.err != nil && time.Since(l.deadline) > retryPause {
		c.startListing(fetch)
	}
	return l.offer, l.err
}

// startListing starts a listing unless one is under way. The caller holds c.mu.
func (c *Client) startListing(fetch Fetch) {
	l := &c.listing
	if l.running != nil {
		return
	}
	wait := laterWait
	if l.deadline.IsZero() {
		wait = firstWait
		if l.offer.Tools == nil {
			l.err = ErrStarting
		}
	}
	l.running, l.deadline = make(chan struct{}), time.Now().Add(wait)
	go func() {
		err := c.withTools(c.life, fetch, func(context.Context, lease, Offer) (bool, error) { return false, nil })
		c.mu.Lock()
		defer c.mu.Unlock()
		if err != nil {
			l.offer, l.err = Offer{}, err
		}
		close(l.running)
		l.running = nil
	}()
}
