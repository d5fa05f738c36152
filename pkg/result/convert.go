package result

import (
	"encoding/json"
	"fmt"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"
)

// Decode reads a result of any specification version from 0.3.0 on. They differ
// only in fields that are optional or implied, so the declared version, which
// plugins sometimes omit, is not needed.
func Decode(data []byte) (*current.Result, error) {
	r := &current.Result{}
	if err := json.Unmarshal(data, r); err != nil {
		return nil, fmt.Errorf("decode result: %w", err)
	}
	r.CNIVersion = current.ImplementedSpecVersion
	// A null in any of the lists makes the CNI library's conversions panic.
	r.IPs, r.Routes = withoutNil(r.IPs), withoutNil(r.Routes)
	for i := range r.Interfaces {
		if r.Interfaces[i] == nil {
			return nil, fmt.Errorf("decode result: interfaces[%d] is null", i)
		}
	}
	return r, nil
}

func withoutNil[T any](list []*T) []*T {
	return slices.DeleteFunc(list, func(p *T) bool { return p == nil })
}

// Encode writes r in the given specification version.
func Encode(r *current.Result, version string) ([]byte, error) {
	clone := *r // a conversion within 1.x sets the version in place
	converted, err := clone.GetAsVersion(version)
	if err != nil {
		return nil, fmt.Errorf("convert result to %s: %w", version, err)
	}
	return json.Marshal(converted)
}
