// Uploads a table, runs a filtered search on it, looks up rows on a pipeline, and reads a typed error.
// docs/wire-api.md has the commands that build it.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"io"
	"log"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "example.com/search/gen/tensorsift/v1"
)

const (
	rows, columns = 100_000, 4
	chunkBytes    = 1 << 20
	table, year   = "go/table", "go/year"
)

func stored(name string) *pb.Operand {
	return &pb.Operand{Source: &pb.Operand_Stored{Stored: name}}
}

func value(name string) *pb.Operand {
	return &pb.Operand{Source: &pb.Operand_Value{Value: name}}
}

func literal(tensor *pb.Tensor) *pb.Operand {
	return &pb.Operand{Source: &pb.Operand_Tensor{Tensor: tensor}}
}

// upload stores a slice of numbers for an hour. A stream carries a tensor of any size.
func upload(ctx context.Context, client pb.TensorServiceClient, name string, declared *pb.Tensor, numbers any) error {
	var data bytes.Buffer
	if err := binary.Write(&data, binary.LittleEndian, numbers); err != nil {
		return err
	}
	stream, err := client.RunStream(ctx)
	if err != nil {
		return err
	}
	err = stream.Send(&pb.RunStreamRequest{Part: &pb.RunStreamRequest_Header{Header: &pb.RunRequest{
		Inputs: []*pb.Input{{Name: "x", Tensor: declared, Streamed: true}},
		Writes: []*pb.Write{{Name: name, Value: value("x"), Ttl: durationpb.New(time.Hour)}},
	}}})
	for err == nil && data.Len() > 0 {
		chunk := &pb.Chunk{Tensor: 0, Data: data.Next(chunkBytes)}
		err = stream.Send(&pb.RunStreamRequest{Part: &pb.RunStreamRequest_Chunk{Chunk: chunk}})
	}
	if err != nil && err != io.EOF { // EOF means that the server ended the call, and Recv says why.
		return err
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	for {
		if _, err := stream.Recv(); err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// search prints the three rows nearest to the query, among those from 2020 on.
func search(ctx context.Context, client pb.TensorServiceClient, query []float64) error {
	recent := &pb.Compare{
		X:        stored(year),
		Y:        literal(&pb.Tensor{Ints: []int64{2020}}),
		Relation: pb.Relation_RELATION_GREATER_EQUAL,
	}
	scores := &pb.Score{Table: stored(table), Queries: value("query"), Metric: pb.Metric_METRIC_L2}
	nearest := &pb.TopK{X: value("scores"), Count: &pb.TopK_K{K: 3}, Smallest: true, Mask: value("recent")}
	reply, err := client.Run(ctx, &pb.RunRequest{
		Inputs: []*pb.Input{{Name: "query", Tensor: &pb.Tensor{Shape: []int64{columns}, Floats: query}}},
		Nodes: []*pb.Node{
			{Op: &pb.Op{Kind: &pb.Op_Compare{Compare: recent}}, Outputs: []string{"recent"}},
			{Op: &pb.Op{Kind: &pb.Op_Score{Score: scores}}, Outputs: []string{"scores"}},
			{Op: &pb.Op{Kind: &pb.Op_Topk{Topk: nearest}}, Outputs: []string{"distances", "rows"}},
		},
		Outputs:  []*pb.Operand{value("distances"), value("rows")},
		Readable: true,
	})
	if err != nil {
		return err
	}
	for i, row := range reply.Outputs[1].Ints {
		fmt.Printf("row %d at %g\n", row, reply.Outputs[0].Floats[i])
	}
	return nil
}

// lookUp prints the years of each list of ids. It sends the program once, and every call before any reply.
func lookUp(ctx context.Context, client pb.TensorServiceClient, lists ...[]int64) error {
	stream, err := client.Pipeline(ctx)
	if err != nil {
		return err
	}
	batch := &pb.PipelineRequest{}
	for tag, ids := range lists {
		var data []byte
		for _, id := range ids {
			data = binary.LittleEndian.AppendUint64(data, uint64(id))
		}
		call := &pb.PipelineCall{Tag: uint64(tag), Program: 1, TimeoutMicros: 1_000_000}
		if tag == 0 {
			tensor := &pb.Tensor{Dtype: pb.DType_DTYPE_INT64, Shape: []int64{int64(len(ids))}, Data: data}
			gather := &pb.Gather{X: stored(year), Indices: value("ids")}
			call.Request = &pb.RunRequest{
				Inputs:  []*pb.Input{{Name: "ids", Tensor: tensor}},
				Nodes:   []*pb.Node{{Op: &pb.Op{Kind: &pb.Op_Gather{Gather: gather}}, Outputs: []string{"years"}}},
				Outputs: []*pb.Operand{value("years")},
			}
		} else {
			call.Inputs = [][]byte{data}
		}
		batch.Calls = append(batch.Calls, call)
	}
	if err := stream.Send(batch); err != nil && err != io.EOF {
		return err
	}
	if err := stream.CloseSend(); err != nil {
		return err
	}
	replies := make([]*pb.PipelineReply, len(lists)) // They come in any order.
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			break
		} else if err != nil {
			return err
		}
		for _, reply := range message.Replies {
			replies[reply.Tag] = reply
		}
	}
	for tag, reply := range replies {
		if reply == nil {
			return fmt.Errorf("the server is stopping, and did not start call %d", tag)
		} else if failure := reply.GetError(); failure != nil {
			fmt.Printf("ids %v: %s\n", lists[tag], failure.Reason)
			continue
		}
		years := make([]int32, len(lists[tag]))
		data := bytes.NewReader(reply.GetResponse().Outputs[0].Data)
		if err := binary.Read(data, binary.LittleEndian, years); err != nil {
			return err
		}
		fmt.Printf("ids %v have years %v\n", lists[tag], years)
	}
	return nil
}

// reason is the stable name of an error's cause, or "" if the error is gRPC's own.
func reason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.Reason
		}
	}
	return ""
}

func main() {
	server := flag.String("server", "127.0.0.1:50051", "the server's HOST:PORT")
	flag.Parse()
	connection, err := grpc.NewClient(*server, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	client := pb.NewTensorServiceClient(connection)
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	vectors, years := make([]float32, rows*columns), make([]int32, rows)
	for row := range years {
		vectors[row*columns], years[row] = float32(row), int32(2000+row%25)
	}
	if err := upload(ctx, client, table, &pb.Tensor{Dtype: pb.DType_DTYPE_FLOAT32, Shape: []int64{rows, columns}}, vectors); err != nil {
		log.Fatal(err)
	}
	if err := upload(ctx, client, year, &pb.Tensor{Dtype: pb.DType_DTYPE_INT32, Shape: []int64{rows}}, years); err != nil {
		log.Fatal(err)
	}
	if err := search(ctx, client, []float64{90_000.25, 0, 0, 0}); err != nil {
		log.Fatal(err)
	}
	if err := lookUp(ctx, client, []int64{7}, []int64{24, 25, rows - 1}, []int64{rows}); err != nil {
		log.Fatal(err)
	}

	pastTheEnd := &pb.Gather{X: stored(table), Indices: literal(&pb.Tensor{Ints: []int64{rows}})}
	_, err = client.Apply(ctx, &pb.ApplyRequest{Op: &pb.Op{Kind: &pb.Op_Gather{Gather: pastTheEnd}}})
	fmt.Printf("%s %s: %s\n", status.Code(err), reason(err), status.Convert(err).Message())
}
