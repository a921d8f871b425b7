package keeper

import (
	"bufio"
	"context"
	"errors"
	"io"
	"time"

	"abadge-sandbox/internal/wire"
)

const (
	maxConnections = 2 * (maxRuns + maxWaiting)
	// A request past smallRequest stays unread while its account has maxLarge others.
	smallRequest = 64 << 10
	maxLarge     = 2 * maxRuns

	maxStrangerConnections = 32
	maxStrangerRequest     = 4096
	strangers              = -1
)

// A share is what one account can tie up of the keeper's descriptors, memory and
// time. All accounts that are no agent have one between them.
type share struct {
	connections, large chan struct{}
	// Work that keeps a processor or a database busy goes one piece at a time.
	decoding, listing chan struct{}
}

// enter takes one of the account's connections.
func (k *Keeper) enter(uid int, stranger bool) (*share, error) {
	limit := maxConnections
	if stranger {
		uid, limit = strangers, maxStrangerConnections
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.shares[uid] == nil {
		k.shares[uid] = &share{make(chan struct{}, limit), make(chan struct{}, maxLarge), make(chan struct{}, 1), make(chan struct{}, 1)}
	}
	select {
	case k.shares[uid].connections <- struct{}{}:
		return k.shares[uid], nil
	default:
		return nil, wire.Refuse(wire.RateLimited, "past the limit of %d connections", limit).WithHint("wait for calls to finish")
	}
}

// take waits for a place in slots. release is safe to call after an error too.
func (c *call) take(slots chan struct{}) (release func(), err error) {
	release = func() { <-slots }
	select {
	case slots <- struct{}{}:
		return release, nil
	default:
	}
	select {
	case slots <- struct{}{}:
		return release, nil
	case <-c.ctx.Done():
		return func() {}, c.ctx.Err()
	}
}

func decode[T any](c *call, data []byte) (T, error) {
	return inTurn(c, c.share.decoding, func() (T, error) { return wire.Decode[T](data) })
}

// inTurn runs work that keeps a processor or a database busy, once turn is free.
func inTurn[T any](c *call, turn chan struct{}, work func() (T, error)) (result T, err error) {
	release, err := c.take(turn)
	defer release()
	if err != nil {
		return result, err
	}
	return work()
}

// read takes the request. Call release, also after an error, once it is done with.
func (c *call) read(stranger bool) (request wire.Request, release func(), err error) {
	limit := smallRequest
	if release = func() {}; stranger {
		limit = maxStrangerRequest
	}
	line, err := c.readLine(limit)
	if errors.Is(err, io.EOF) && len(line) == smallRequest {
		var rest []byte
		if release, err = c.take(c.share.large); err == nil {
			rest, err = c.readLine(wire.MaxRequest - smallRequest)
		}
		line = append(line, rest...)
	}
	switch {
	case c.ctx.Err() != nil:
		err = c.ctx.Err()
	case err == nil:
		request, err = decode[wire.Request](c, line)
	case stranger:
		err = c.unauthorized()
	case len(line) == wire.MaxRequest:
		err = wire.TooLarge()
	default:
		err = wire.Invalid("want one JSON object and a line end")
	}
	return request, release, err
}

func (c *call) readLine(limit int) ([]byte, error) {
	_ = c.conn.SetReadDeadline(time.Now().Add(patience))
	defer func() { _ = c.conn.SetReadDeadline(time.Time{}) }()
	defer context.AfterFunc(c.ctx, func() { _ = c.conn.SetReadDeadline(time.Now()) })()
	return bufio.NewReader(io.LimitReader(c.conn, int64(limit))).ReadBytes('\n')
}
