package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"
	"time"

	"github.com/sandmesh/sandmesh/internal/identity"
)

const (
	// PieceSize is how much of a batch one datagram carries.
	PieceSize = 1240
	// MaxPieces is enough for a batch that holds one write of the largest size.
	MaxPieces = 64

	// maxPartial bounds the batches that are being put together, and partialTime how long each is kept.
	maxPartial  = 128
	partialTime = 5 * time.Second

	batchPurpose identity.Purpose = "batch/1"
)

// A Batch is a run of writes, signed by their origin. Relays pass it on unchanged.
type Batch struct {
	Writes    [][]byte
	Signature []byte
	Cert      []byte // the origin's, when receivers may not have its row yet
}

func (b Batch) signed(run Run) []byte {
	msg := binary.BigEndian.AppendUint64(run.Origin[:], run.First)
	msg = binary.BigEndian.AppendUint64(msg, run.Last)
	for _, write := range b.Writes {
		msg = append(binary.BigEndian.AppendUint32(msg, uint32(len(write))), write...)
	}
	return msg
}

// Verify reports whether the run's author, who holds key, signed the batch.
func (b Batch) Verify(run Run, key identity.Key) bool {
	author := run.Author()
	return bytes.HasPrefix(key[:], author[:]) && key.Verify(batchPurpose, b.signed(run), b.Signature)
}

// Pieces signs the batch and cuts it into datagrams' worth.
func (b Batch) Pieces(run Run, key identity.PrivateKey) []Piece {
	b.Signature = key.Sign(batchPurpose, b.signed(run))
	// The pieces are kept, and the encoder's buffer has a kilobyte however little is in it.
	chunks := slices.Collect(slices.Chunk(slices.Clone(Marshal(b)), PieceSize))
	pieces := make([]Piece, len(chunks))
	for i, chunk := range chunks {
		pieces[i] = Piece{Run: run, Index: uint8(i), Count: uint8(len(chunks)), Data: chunk}
	}
	return pieces
}

// Valid reports whether the piece's numbers make sense.
func (p Piece) Valid() bool {
	return p.Index < p.Count && p.Count <= MaxPieces && len(p.Data) > 0 && p.Run.First > 0 && p.Run.First <= p.Run.Last
}

// ErrCrowded means that too many batches are waiting for pieces.
var ErrCrowded = errors.New("too many unfinished batches")

// An Assembler puts batches together from pieces that come in any order, and
// from any number of sendings. The zero value is ready; it is for one goroutine.
type Assembler struct {
	partial map[partialKey]*partial
}

type partialKey struct {
	run   Run
	count uint8
}

type partial struct {
	chunks  [][]byte
	missing int
	began   time.Time
}

// Add takes a valid piece, and returns the encoded batch if that was its last.
func (a *Assembler) Add(piece Piece, now time.Time) ([]byte, error) {
	if piece.Count == 1 {
		return piece.Data, nil
	}
	key := partialKey{piece.Run, piece.Count}
	p := a.partial[key]
	if p == nil {
		a.expire(now)
		if len(a.partial) >= maxPartial {
			return nil, ErrCrowded
		}
		p = &partial{chunks: make([][]byte, piece.Count), missing: int(piece.Count), began: now}
		a.partial[key] = p
	}
	if p.chunks[piece.Index] == nil {
		p.chunks[piece.Index] = piece.Data
		p.missing--
	}
	if p.missing > 0 {
		return nil, nil
	}
	delete(a.partial, key)
	return slices.Concat(p.chunks...), nil
}

func (a *Assembler) expire(now time.Time) {
	if a.partial == nil {
		a.partial = map[partialKey]*partial{}
	}
	for key, p := range a.partial {
		if now.Sub(p.began) > partialTime {
			delete(a.partial, key)
		}
	}
}
