package keeper

import (
	"abadge-sandbox/internal/broker"
	"abadge-sandbox/internal/policy"
)

// protocolBroker returns the broker for one item under the brokered grant g, or
// nil if g has only HTTP rules.
func (k *Keeper) protocolBroker(_ *policy.Grant, _ broker.Host) (broker.Broker, error) {
	return nil, nil
}
