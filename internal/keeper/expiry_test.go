package keeper

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"

	"abadge-sandbox/internal/account"
	"abadge-sandbox/internal/policy"
	"abadge-sandbox/internal/policyfs"
	"abadge-sandbox/internal/wire"
)

// Five minutes is too long for the integration tests, so this runs a private
// daemon, with real sandboxes, in the test's own process.
func TestMountsAndOutputExpire(t *testing.T) {
	if mountLife != 5*time.Minute || outputLife != 5*time.Minute {
		t.Errorf("mounts last %v and output %v", mountLife, outputLife)
	}
	defer func(mount, output time.Duration) { mountLife, outputLife = mount, output }(mountLife, outputLife)
	mountLife, outputLife = 3*time.Second, time.Second
	t.Setenv("TOKEN", "a value")
	self := account.Self()
	private := &Private{Socket: "@" + t.TempDir(), Policy: policyfs.Setup{
		Keeper: self, Only: &self, Caller: &policy.Caller{ID: self, Dir: t.TempDir()},
		Fixed: &policy.File{Path: "/p.toml", Data: []byte("item.token.env = 'TOKEN'\ngrant.g = { level = 'brokered', item = 'token', output = true }")},
	}}
	ctx, stop := context.WithCancel(t.Context())
	state := make(chan error, 2)
	go func() {
		state <- Daemon{Log: hclog.NewNullLogger(), Private: private, Ready: func() { state <- nil }}.Run(ctx)
	}()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	check(<-state)
	defer func() {
		stop()
		check(<-state)
	}()

	c := &wire.Client{Sockets: []string{private.Socket}}
	m, err := wire.Call[wire.Mount](ctx, c, wire.OpMountSecret, wire.MountSecret{ItemID: "token"}, nil)
	check(err)
	watch := wire.UseSecret{
		Command: "sh", Args: []string{"-c", "test -e $0 && while test -e $0; do sleep 0.05; done", "{{mount:" + m.MountID + "}}"},
		MountIDs: []string{m.MountID}, TimeoutSeconds: new(60.0),
	}
	run, err := wire.Call[wire.Run](ctx, c, wire.OpUseSecret, watch, nil)
	if check(err); *run.ExitCode != 0 {
		t.Errorf("the file was not there and then gone: %+v", run)
	}
	_, err = wire.Call[wire.Run](ctx, c, wire.OpUseSecret, watch, nil)
	if refusal, _ := errors.AsType[*wire.Error](err); refusal == nil || refusal.Code != wire.MountNotFound {
		t.Errorf("an expired mount: %v", err)
	}

	reads := 0
	for ; reads < 300; reads++ {
		if _, err := wire.Call[wire.Output](ctx, c, wire.OpReadOutput, wire.ReadOutput{RunID: run.RunID}, nil); err != nil {
			break
		}
		time.Sleep(100 * time.Millisecond)
	}
	if reads == 0 || reads == 300 {
		t.Errorf("the output could be read %d times", reads)
	}
}
