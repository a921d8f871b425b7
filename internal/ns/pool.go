package ns

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"abadge-sandbox/internal/policy"
)

// A spec is all that a sandbox is built from. Sandboxes of one spec are alike.
type spec struct {
	agent *policy.Agent
	policy.Confinement
	addresses []netip.Addr
}

func specFor(grants []*policy.Grant) spec {
	return spec{grants[0].Agent, policy.Confine(grants), literalAddresses(grants)}
}

func (s spec) key() string {
	a := s.agent
	return fmt.Sprintf("%q %q %q %v %v %v", a.Workspace, a.Read, a.Path, a.Facts, s.Confinement, s.addresses)
}

const (
	// poolSize bounds idle memory, whatever the number of agents and grants.
	poolSize = 6
	// poolDepth is how many sandboxes are kept ready for a spec that is in use.
	poolDepth = 3
	// refillDelay lets a short command finish before the next sandbox's
	// creation competes with it for the processor.
	refillDelay = 10 * time.Millisecond
)

// A pool takes the creation of sandboxes off the path of a call.
type pool struct {
	builder *builder
	enabled bool

	mu      sync.Mutex
	closed  bool
	idle    []*box   // least recently wanted first
	recent  []string // the keys of the last few claims
	filling map[string]int
	claimed map[uint64]*box
}

func newPool(b *builder, enabled bool) *pool {
	return &pool{builder: b, enabled: enabled, filling: map[string]int{}, claimed: map[uint64]*box{}}
}

// claim hands a sandbox over for good.
func (p *pool) claim(s spec) (*box, error) {
	key := s.key()
	b, more := p.take(key)
	for b != nil && !b.current() {
		go b.discard()
		b, more = p.take(key)
	}
	if b == nil {
		var err error
		if b, err = p.builder.build(s); err != nil {
			return nil, err
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	// Only a spec that keeps being asked for gets more than one. Otherwise many
	// agents taking turns would build sandboxes only to push each other's out.
	p.recent = append(p.recent[max(0, len(p.recent)-poolSize+1):], key)
	depth := min(poolDepth, len(slices.DeleteFunc(slices.Clone(p.recent), func(other string) bool { return other != key })))
	delay := refillDelay
	if !more && depth == poolDepth {
		delay = 0
	}
	time.AfterFunc(delay, func() { p.fill(s, depth) })
	p.claimed[b.id] = b
	go func() {
		<-b.gone
		p.mu.Lock()
		defer p.mu.Unlock()
		delete(p.claimed, b.id)
	}()
	return b, nil
}

// take removes an idle sandbox, and reports whether another like it is left.
func (p *pool) take(key string) (taken *box, more bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	var same, others []*box
	for _, b := range p.idle {
		if b.key == key {
			same = append(same, b)
		} else {
			others = append(others, b)
		}
	}
	if len(same) == 0 {
		return nil, false
	}
	p.idle = slices.Concat(others, same[1:])
	return same[0], len(same) > 1
}

// fill starts building until depth sandboxes of s are ready or on their way.
func (p *pool) fill(s spec, depth int) {
	key := s.key()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, b := range p.idle {
		if b.key == key {
			depth--
		}
	}
	for ; p.enabled && !p.closed && p.filling[key] < depth; p.filling[key]++ {
		go func() {
			// A call that needs this spec will meet the same error and report it.
			b, err := p.builder.build(s)
			p.mu.Lock()
			defer p.mu.Unlock()
			if p.filling[key]--; p.filling[key] == 0 {
				delete(p.filling, key)
			}
			if err != nil {
				return
			}
			if p.idle = append(p.idle, b); len(p.idle) > poolSize {
				go p.idle[0].discard()
				p.idle = slices.Delete(p.idle, 0, 1)
			}
		}()
	}
}

// expect takes the specs of a new policy's grants. It drops the sandboxes that
// none of them can use, and makes the first few ready for their first call.
func (p *pool) expect(specs []spec) {
	keys := map[string]bool{}
	var first []spec
	for _, s := range specs {
		if key := s.key(); !keys[key] {
			keys[key], first = true, append(first, s)
		}
	}
	p.mu.Lock()
	p.idle = slices.DeleteFunc(p.idle, func(b *box) bool {
		if !keys[b.key] {
			go b.discard()
		}
		return !keys[b.key]
	})
	room := poolSize - poolDepth - len(p.idle)
	p.mu.Unlock()
	for _, s := range first[:max(0, min(room, len(first)))] {
		p.fill(s, 1)
	}
}

func (p *pool) kill(id uint64) {
	p.mu.Lock()
	b := p.claimed[id]
	p.mu.Unlock()
	if b != nil {
		b.kill()
	}
}

// close ends every sandbox.
func (p *pool) close() {
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.builder.close()
}
