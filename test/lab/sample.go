package lab

import (
	"hash/crc32"
	"os"
	"strconv"
	"testing"
)

// sampleVariable holds a number if each test is to run only one of its variants.
const sampleVariable = "LAB_SAMPLE"

// Sample returns those of a test's variants, such as firewalls, that this run covers: all of them, or with
// LAB_SAMPLE=N the one that N and the test's name pick. Three numbers in a row cover all.
func Sample[Variant Firewall | int](t *testing.T, variants []Variant) []Variant {
	t.Helper()
	setting := os.Getenv(sampleVariable)
	if setting == "" {
		return variants
	}
	turn, err := strconv.ParseUint(setting, 10, 16)
	if err != nil {
		t.Fatalf("%s must be a small whole number: %v", sampleVariable, err)
	}
	pick := (uint64(crc32.ChecksumIEEE([]byte(t.Name()))) + turn) % uint64(len(variants))
	return variants[pick : pick+1]
}
